# llm-d's optimized baseline: stay with a warm prefix, then the fewest tokens to prefill.
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: prefix-cache-affinity-filter
- type: token-load-scorer
