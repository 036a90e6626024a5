{{- if ne (empty .Values.adapters.dir) (empty .Values.adapters.volume) }}
{{- fail "set adapters.dir and adapters.volume together" }}
{{- end }}
{{- if kindIs "slice" .Values.adapters.list }}
{{- /* Apart from config.yaml, whose checksum restarts the pods. */}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ print .Release.Name "-adapters" | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
data:
  adapters.yaml: {{ dict "version" 1 "adapters" .Values.adapters.list | toYaml | quote }}
{{- end }}
