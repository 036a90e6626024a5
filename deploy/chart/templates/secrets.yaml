{{- range $key, $secret := include "warmroute.generated" . | fromJson }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret.name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" $ | nindent 4 }}
data:
  {{ $key }}: {{ $secret.value | quote }}
{{- end }}
