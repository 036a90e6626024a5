apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: disagg-profile-handler
  parameters:
    stageOrder: prefill-first
    deciders:
      prefill: prefix-based-pd-decider
- type: prefix-based-pd-decider
  parameters:
    nonCachedTokens: 14770
- type: prefill-filter
- type: decode-filter
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.077
- type: token-load-scorer
  parameters:
    queueThresholdTokens: 100000
- type: active-request-scorer
  parameters:
    idleThreshold: 13
- type: kv-cache-utilization-scorer
- type: topology-extractor
- type: topology-affinity-scorer
schedulingProfiles:
- name: prefill
  plugins:
  - pluginRef: prefill-filter
  - pluginRef: prefix-cache-scorer
    weight: 0.231
  - pluginRef: token-load-scorer
    weight: 0.572
  - pluginRef: kv-cache-utilization-scorer
    weight: 17.0
- name: decode
  plugins:
  - pluginRef: decode-filter
  - pluginRef: prefix-cache-scorer
    weight: 6.42
  - pluginRef: active-request-scorer
    weight: 7.47
  - pluginRef: kv-cache-utilization-scorer
    weight: 3.64
  - pluginRef: topology-affinity-scorer
    weight: 2.99
