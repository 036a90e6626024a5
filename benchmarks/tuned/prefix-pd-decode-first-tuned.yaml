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
    nonCachedTokens: 531
- type: prefill-filter
- type: decode-filter
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.216
- type: token-load-scorer
  parameters:
    queueThresholdTokens: 100000
- type: active-request-scorer
  parameters:
    idleThreshold: 16
- type: kv-cache-utilization-scorer
- type: topology-extractor
- type: topology-affinity-scorer
schedulingProfiles:
- name: decode
  plugins:
  - pluginRef: decode-filter
  - pluginRef: prefix-cache-scorer
    weight: 2.67
  - pluginRef: active-request-scorer
    weight: 3.74
  - pluginRef: kv-cache-utilization-scorer
    weight: 0.306
- name: prefill
  plugins:
  - pluginRef: prefill-filter
  - pluginRef: prefix-cache-scorer
    weight: 22.7
  - pluginRef: token-load-scorer
    weight: 0.223
  - pluginRef: kv-cache-utilization-scorer
    weight: 9.54
  - pluginRef: topology-affinity-scorer
    weight: 1.58
