apiVersion: v1
kind: ConfigMap
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
data:
  config.yaml: {{ .Values.config | quote }}
  {{- if .Values.envoy.enabled }}
  {{- $address := printf "%q, ipv4_compat: %t, port_value: 8081" .Values.envoy.address (contains ":" .Values.envoy.address) }}
  {{- $envoy := .Files.Get "envoy.yaml" | replace "127.0.0.1, port_value: 8081" $address }}
  {{- if not .Values.envoy.replyBodies }}
  {{- $envoy = replace "response_body_mode: FULL_DUPLEX_STREAMED" "response_body_mode: NONE" $envoy }}
  {{- end }}
  envoy.yaml: | {{- $envoy | nindent 4 }}
  {{- end }}
