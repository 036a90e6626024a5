{{- $service := .Values.service }}
{{- $isInternal := eq $service.type "ClusterIP" }}
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
    {{- include "warmroute.strings" (list 4 $service.labels) }}
  {{- with $service.annotations }}
  annotations: {{- include "warmroute.strings" (list 4 .) }}
  {{- end }}
spec:
  type: {{ $service.type }}
  {{- range $key := list "externalTrafficPolicy" "loadBalancerClass" "loadBalancerSourceRanges" }}
  {{- with get $service $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "warmroute.labels" . | nindent 4 }}
  ports:
  {{- if include "warmroute.forGateway" . }}
  - name: grpc
    port: 9002
    appProtocol: http2
  {{- else }}
  - name: http
    port: {{ $service.port }}
    targetPort: http
  {{- end }}
    {{- with $service.nodePort }}
    nodePort: {{ . }}
    {{- end }}
  {{- if $isInternal }}
  - {name: metrics, port: 9090}
  {{- end }}
{{- if not $isInternal }}
---
# Apart, so that metrics and the dashboard are not published along with the clients' port.
apiVersion: v1
kind: Service
metadata:
  name: {{ print .Release.Name "-metrics" | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
spec:
  ipFamilyPolicy: PreferDualStack
  selector: {{- include "warmroute.labels" . | nindent 4 }}
  ports:
  - {name: metrics, port: 9090}
{{- end }}
{{- if and .Values.podDisruptionBudget.enabled (gt (int .Values.replicas) 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "warmroute.labels" . | nindent 6 }}
{{- end }}
