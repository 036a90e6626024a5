# Pick the prefill server, then a decode server, best in its rack.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: disagg-profile-handler
  parameters:
    stageOrder: prefill-first
    deciders: {prefill: prefix-based-pd-decider}
- type: prefix-based-pd-decider
  parameters: {nonCachedTokens: 1024}
- type: prefill-filter
- type: decode-filter
- type: prefix-cache-scorer
- type: token-load-scorer
  parameters: {queueThresholdTokens: 100000}
- type: active-request-scorer
- type: kv-cache-utilization-scorer
- type: topology-extractor
- type: topology-affinity-scorer
schedulingProfiles:
- name: prefill
  plugins:
  - pluginRef: prefill-filter
  - {pluginRef: prefix-cache-scorer, weight: 3}
  - {pluginRef: token-load-scorer, weight: 2}
  - {pluginRef: kv-cache-utilization-scorer, weight: 2}
- name: decode
  plugins:
  - pluginRef: decode-filter
  - {pluginRef: prefix-cache-scorer, weight: 3}
  - {pluginRef: active-request-scorer, weight: 2}
  - {pluginRef: kv-cache-utilization-scorer, weight: 2}
  - {pluginRef: topology-affinity-scorer, weight: 5}
