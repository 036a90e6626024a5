# What `warmroute serve` runs without a config: llm-d's default weights, LoRA affinity, and the
# router's own counts, which keep a burst between two scrapes from landing on one server.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
- type: kv-cache-utilization-scorer
- type: prefix-cache-scorer
- type: lora-affinity-scorer
  parameters: {rememberPlacements: true}
- type: active-request-scorer
- type: active-request-scorer
  name: overload
  parameters: {idleThreshold: 8}
schedulingProfiles:
- name: default
  plugins:
  - {pluginRef: queue-scorer, weight: 2}
  - {pluginRef: kv-cache-utilization-scorer, weight: 2}
  - {pluginRef: prefix-cache-scorer, weight: 3}
  - {pluginRef: lora-affinity-scorer, weight: 2}
  - {pluginRef: active-request-scorer, weight: 0.3}
  - {pluginRef: overload, weight: 4}
