{{- if .Values.pool.create }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ .Values.pool.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- range $key, $value := .Values.pool.selector }}
      {{ $key | quote }}: {{ $value | quote }}
      {{- end }}
  targetPorts:
  {{- range .Values.pool.targetPorts }}
  - number: {{ . }}
  {{- end }}
  {{- if include "warmroute.forGateway" . }}
  endpointPickerRef:
    name: {{ .Release.Name | quote }}
    port: {number: 9002}
  {{- end }}
{{- end }}
