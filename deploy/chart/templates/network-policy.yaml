{{- $policy := .Values.networkPolicy }}
{{- $port := ternary 8081 8080 .Values.envoy.enabled }}
{{- $callers := $policy.clients }}
{{- if and $policy.enabled (include "warmroute.forGateway" .) }}
{{- /* The picker hands the model servers' key to its callers, so only gateways may call it. */}}
{{- if not $policy.gateways }}{{ fail "networkPolicy.gateways is empty, which would let every pod call the picker" }}{{ end }}
{{- $port = 9002 }}
{{- $callers = $policy.gateways }}
{{- end }}
{{- /* Policies add up, so one that admits everyone would only undo a namespace's own rules. */}}
{{- if and $policy.enabled (or $callers $policy.otherPorts) }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmroute.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - ports: [{port: {{ $port }}}]
    {{- with $callers }}
    from: {{ toJson . }}
    {{- end }}
  # Probes, metrics, and whichever port a config opens for KV events.
  - ports: [{port: 1, endPort: {{ sub $port 1 }}}, {port: {{ add1 $port }}, endPort: 65535}]
    {{- with $policy.otherPorts }}
    from: {{ toJson . }}
    {{- end }}
{{- end }}
