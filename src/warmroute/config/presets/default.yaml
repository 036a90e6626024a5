# What `warmroute serve` runs without a config.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: risk-picker
- type: approx-prefix-cache-producer
  # Half the hashing of llm-d's 64. A miss this short costs a server a few milliseconds.
  parameters: {blockSizeTokens: 128}
