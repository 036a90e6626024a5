apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: cache-aware-scorer
