apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: cache-aware-scorer
  parameters:
    cacheThreshold: 0.369
    balanceAbsThreshold: 67
    balanceRelThreshold: 3.69
