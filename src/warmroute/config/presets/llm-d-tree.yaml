# The decision tree that llm-d used before it had scorers.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: low-queue-filter
- type: lora-affinity-filter
- type: least-queue-filter
- type: least-kv-cache-filter
- type: random-picker
- type: decision-tree-filter
  parameters:
    current: {pluginRef: low-queue-filter}
    nextOnSuccess:
      decisionTree:
        current: {pluginRef: lora-affinity-filter}
        nextOnSuccessOrFailure:
          decisionTree:
            current: {pluginRef: least-queue-filter}
            nextOnSuccessOrFailure: {pluginRef: least-kv-cache-filter}
    nextOnFailure:
      decisionTree:
        current: {pluginRef: least-queue-filter}
        nextOnSuccessOrFailure:
          decisionTree:
            current: {pluginRef: lora-affinity-filter}
            nextOnSuccessOrFailure: {pluginRef: least-kv-cache-filter}
schedulingProfiles:
- name: default
  plugins:
  - pluginRef: decision-tree-filter
