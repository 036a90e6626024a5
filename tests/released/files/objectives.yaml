apiVersion: llm-d.ai/v1alpha2
kind: InferenceObjective
metadata: {name: interactive}
spec:
  poolRef: {name: pool}
  priority: 7
---
apiVersion: llm-d.ai/v1alpha2
kind: InferenceModelRewrite
metadata: {name: aliases}
spec:
  poolRef: {name: pool}
  rules:
  - matches: [{model: {type: Exact, value: alias}}]
    targets: [{modelRewrite: sql, weight: 1}]
