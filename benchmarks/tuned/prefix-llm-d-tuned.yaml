apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.615
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: queue-scorer
    weight: 0.495
  - pluginRef: kv-cache-utilization-scorer
    weight: 0.302
  - pluginRef: prefix-cache-scorer
    weight: 0.778
