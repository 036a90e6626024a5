apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- type: precise-prefix-cache-producer
  name: precise
  parameters: {speculativeIndexing: true}
- type: prefix-cache-scorer
  name: prefix
  parameters: {prefixMatchInfoProducerName: precise}
- type: queue-scorer
- type: decode-filter
- type: max-score-picker
- type: concurrency-detector
  parameters: {maxConcurrency: 56}
- type: round-robin-fairness-policy
schedulingProfiles:
- name: default
  plugins:
  - {pluginRef: decode-filter}
  - {pluginRef: prefix, weight: 3}
  - {pluginRef: queue-scorer, weight: 2}
  - {pluginRef: max-score-picker}
flowControl:
  saturationDetector: {pluginRef: concurrency-detector}
  defaultRequestTTL: 10s
  defaultPriorityBand: {fairnessPolicyRef: round-robin-fairness-policy, maxRequests: 200}
