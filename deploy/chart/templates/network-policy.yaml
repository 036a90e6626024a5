{{- if and (include "warmroute.forGateway" .) .Values.networkPolicy.enabled }}
{{- if not .Values.networkPolicy.gateways }}{{ fail "networkPolicy.gateways is empty, which would let every pod call the picker" }}{{ end }}
# The picker hands the model servers' key to its callers, so only gateways may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmroute.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - from: {{ toJson .Values.networkPolicy.gateways }}
    ports: [{port: 9002}]
  # Probes, metrics, and whichever port a config opens for KV events.
  - ports: [{port: 1, endPort: 9001}, {port: 9003, endPort: 65535}]
{{- end }}
