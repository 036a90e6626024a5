apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: disagg-profile-handler
  parameters:
    stageOrder: decode-first
    deciders:
      prefill: prefix-based-pd-decider
- type: prefix-based-pd-decider
  parameters:
    nonCachedTokens: 17346
- type: prefill-filter
- type: decode-filter
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.351
- type: token-load-scorer
  parameters:
    queueThresholdTokens: 100000
- type: active-request-scorer
  parameters:
    idleThreshold: 21
- type: kv-cache-utilization-scorer
- type: topology-extractor
- type: topology-affinity-scorer
schedulingProfiles:
- name: decode
  plugins:
  - pluginRef: decode-filter
  - pluginRef: prefix-cache-scorer
    weight: 27.6
  - pluginRef: active-request-scorer
    weight: 4.37
  - pluginRef: kv-cache-utilization-scorer
    weight: 22.2
- name: prefill
  plugins:
  - pluginRef: prefill-filter
  - pluginRef: prefix-cache-scorer
    weight: 2.01
  - pluginRef: token-load-scorer
    weight: 4.16
  - pluginRef: kv-cache-utilization-scorer
    weight: 0.497
  - pluginRef: topology-affinity-scorer
    weight: 7.92
