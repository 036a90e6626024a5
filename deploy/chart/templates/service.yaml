apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "warmroute.labels" . | nindent 4 }}
  ports:
  {{- if include "warmroute.forGateway" . }}
  - {name: grpc, port: 9002, appProtocol: http2}
  {{- else }}
  - {name: http, port: 8080, targetPort: http}
  {{- end }}
  - {name: metrics, port: 9090}
{{- if gt (int .Values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "warmroute.labels" . | nindent 6 }}
{{- end }}
