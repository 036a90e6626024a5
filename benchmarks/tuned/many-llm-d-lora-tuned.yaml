apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
  parameters:
    matchLengthWeight: 0.838
- type: lora-affinity-scorer
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: queue-scorer
    weight: 0.432
  - pluginRef: kv-cache-utilization-scorer
    weight: 11.4
  - pluginRef: prefix-cache-scorer
    weight: 22.7
  - pluginRef: lora-affinity-scorer
    weight: 0.291
