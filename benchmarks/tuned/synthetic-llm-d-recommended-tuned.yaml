apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: prefix-cache-affinity-filter
  parameters:
    affinityThreshold: 0.0923
    maxTTFTPenaltyMs: 15000.0
- type: token-load-scorer
