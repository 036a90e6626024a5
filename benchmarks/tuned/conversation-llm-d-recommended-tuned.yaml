apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: prefix-cache-affinity-filter
  parameters:
    affinityThreshold: 0.691
    maxTTFTPenaltyMs: 18500.0
- type: token-load-scorer
