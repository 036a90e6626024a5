{{- if .Values.pool.create }}
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: {{ .Values.pool.name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "warmroute.strings" (list 6 .Values.pool.selector) }}
  targetPorts:
  {{- range .Values.pool.targetPorts }}
  - number: {{ . }}
  {{- end }}
  # The CRD requires it before v1.6. Only a gateway that routes to this pool reads it.
  endpointPickerRef:
    name: {{ .Release.Name | quote }}
    port: {number: 9002}
    failureMode: FailClose
{{- end }}
