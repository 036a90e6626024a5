apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.692
- type: lora-affinity-scorer
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: queue-scorer
    weight: 0.175
  - pluginRef: kv-cache-utilization-scorer
    weight: 1.1
  - pluginRef: prefix-cache-scorer
    weight: 23.6
  - pluginRef: lora-affinity-scorer
    weight: 2.09
