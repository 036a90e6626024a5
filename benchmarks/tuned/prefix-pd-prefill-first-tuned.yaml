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
    nonCachedTokens: 3586
- type: prefill-filter
- type: decode-filter
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.968
- type: token-load-scorer
  parameters:
    queueThresholdTokens: 100000
- type: active-request-scorer
  parameters:
    idleThreshold: 11
- type: kv-cache-utilization-scorer
- type: topology-extractor
- type: topology-affinity-scorer
schedulingProfiles:
- name: prefill
  plugins:
  - pluginRef: prefill-filter
  - pluginRef: prefix-cache-scorer
    weight: 0.365
  - pluginRef: token-load-scorer
    weight: 0.393
  - pluginRef: kv-cache-utilization-scorer
    weight: 4.17
- name: decode
  plugins:
  - pluginRef: decode-filter
  - pluginRef: prefix-cache-scorer
    weight: 0.798
  - pluginRef: active-request-scorer
    weight: 0.568
  - pluginRef: kv-cache-utilization-scorer
    weight: 1.85
  - pluginRef: topology-affinity-scorer
    weight: 4.28
