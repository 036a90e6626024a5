apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: cache-aware-scorer
  parameters:
    cacheThreshold: 0.177
    balanceAbsThreshold: 7
    balanceRelThreshold: 2.59
