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
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
synthetic:
  peer:
    name: synthetic-llm-d-recommended-tuned, adjusted
    batch_tokens: 1024
    capacity: 6.553
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - type: prefix-cache-affinity-filter
        parameters: {affinityThreshold: 0.05, maxTTFTPenaltyMs: 15000.0}
      - {type: token-load-scorer}
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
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
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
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
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 512}
agent:
  peer:
    name: lmetric
    batch_tokens: 1024
    capacity: 3.535
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: lmetric-scorer}
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
azure-code:
  peer:
    name: llm-d-recommended
    batch_tokens: 1024
    capacity: 75.9
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: prefix-cache-affinity-filter}
      - {type: token-load-scorer}
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
azure-conversation:
  peer:
    name: llm-d, adjusted
    batch_tokens: 1024
    capacity: 39.45
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
      - type: prefix-cache-scorer
        parameters: {matchLengthWeight: 0.0}
      schedulingProfiles:
      - name: default
        plugins:
        - {pluginRef: queue-scorer, weight: 0.6667}
        - {pluginRef: kv-cache-utilization-scorer, weight: 2.0}
        - {pluginRef: prefix-cache-scorer, weight: 3.0}
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
reasoning:
  peer:
    name: llm-d-recommended, adjusted
    batch_tokens: 512
    capacity: 6.525
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - type: prefix-cache-affinity-filter
        parameters: {affinityThreshold: 0.2667, maxTTFTPenaltyMs: 18000}
      - {type: token-load-scorer}
  targets: {batch_tokens: 512}
  no-targets: {batch_tokens: 512}
conversation-70b:
  peer:
    name: conversation-llm-d-recommended-tuned
    batch_tokens: 512
    capacity: 1.788
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - parameters: {affinityThreshold: 0.691, maxTTFTPenaltyMs: 18500.0}
        type: prefix-cache-affinity-filter
      - {type: token-load-scorer}
  targets: {batch_tokens: 512}
  no-targets: {batch_tokens: 512}
synthetic-32b:
  peer:
    name: llm-d-recommended
    batch_tokens: 512
    capacity: 1.965
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: prefix-cache-affinity-filter}
      - {type: token-load-scorer}
  targets: {batch_tokens: 512}
  no-targets: {batch_tokens: 512}
conversation-moe:
  peer:
    name: conversation-llm-d-recommended-tuned
    batch_tokens: 8192
    capacity: 3.418
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - parameters: {affinityThreshold: 0.691, maxTTFTPenaltyMs: 18500.0}
        type: prefix-cache-affinity-filter
      - {type: token-load-scorer}
  targets: {batch_tokens: 8192}
  no-targets: {batch_tokens: 8192}
prefix-a100:
  peer:
    name: llm-d
    batch_tokens: 2048
    capacity: 15.34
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
  targets: {batch_tokens: 2048}
  no-targets: {batch_tokens: 2048}
conversation-mixed:
  peer:
    name: llm-d
    batch_tokens: 512
    capacity: 2.69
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
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
lora-1-s-loads:
  peer:
    name: cache-aware
    batch_tokens: 8192
    capacity: 7.585
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: cache-aware-scorer}
  targets: {batch_tokens: 1024}
  no-targets: {batch_tokens: 1024}
lora-99:
  peer:
    name: lora-llm-d-lora-tuned
    batch_tokens: 1024
    capacity: 22.45
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: queue-scorer}
      - {type: kv-cache-utilization-scorer}
      - parameters: {matchLengthWeight: 0.692}
        type: prefix-cache-scorer
      - {type: lora-affinity-scorer}
      schedulingProfiles:
      - name: default
        plugins:
        - {pluginRef: queue-scorer, weight: 0.175}
        - {pluginRef: kv-cache-utilization-scorer, weight: 1.1}
        - {pluginRef: prefix-cache-scorer, weight: 23.6}
        - {pluginRef: lora-affinity-scorer, weight: 2.09}
conversation-64-servers:
  peer:
    name: cache-aware
    batch_tokens: 1024
    capacity: 34.89
    config:
      apiVersion: llm-d.ai/v1alpha1
      kind: EndpointPickerConfig
      plugins:
      - {type: cache-aware-scorer}
  targets: {batch_tokens: 512}
  no-targets: {batch_tokens: 512}
