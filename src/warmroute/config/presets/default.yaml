# What `warmroute serve` runs without a config.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: risk-picker
