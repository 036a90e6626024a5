conversation:
  peer:
    name: conversation-llm-d-recommended-tuned
    batch_tokens: 1024
    capacity: 5.686
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - type: prefix-cache-affinity-filter
        parameters: {affinityThreshold: 0.691, maxTTFTPenaltyMs: 18500.0}
      - {type: token-load-scorer}
synthetic:
  peer:
    name: synthetic-llm-d-recommended-tuned, adjusted
    batch_tokens: 1024
    capacity: 6.208
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - type: prefix-cache-affinity-filter
        parameters: {affinityThreshold: 0.2769, maxTTFTPenaltyMs: 15000.0}
      - {type: token-load-scorer}
prefix:
  peer:
    name: llm-d
    batch_tokens: 1024
    capacity: 46.74
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
      - {type: prefix-cache-scorer}
      schedulingProfiles:
      - name: default
        plugins:
        - {pluginRef: queue-scorer, weight: 2}
        - {pluginRef: kv-cache-utilization-scorer, weight: 2}
        - {pluginRef: prefix-cache-scorer, weight: 3}
lora:
  peer:
    name: lora-llm-d-lora-tuned
    batch_tokens: 1024
    capacity: 43.09
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
      - type: prefix-cache-scorer
        parameters: {matchLengthWeight: 0.692}
      - {type: lora-affinity-scorer}
      schedulingProfiles:
      - name: default
        plugins:
        - {pluginRef: queue-scorer, weight: 0.175}
        - {pluginRef: kv-cache-utilization-scorer, weight: 1.1}
        - {pluginRef: prefix-cache-scorer, weight: 23.6}
        - {pluginRef: lora-affinity-scorer, weight: 2.09}
