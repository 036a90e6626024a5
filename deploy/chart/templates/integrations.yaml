{{- with .Values.serviceMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "warmroute.metadata" $ | nindent 2 }}
    {{- include "warmroute.strings" (list 4 .labels) }}
spec:
  selector:
    matchLabels: {{- include "warmroute.labels" $ | nindent 6 }}
  endpoints:
  - port: metrics
    path: /metrics
    interval: {{ .interval | quote }}
    {{- if ne $.Values.service.type "ClusterIP" }}
    # The port is then on another Service, and queries still go by the release's name.
    relabelings:
    - {targetLabel: service, replacement: {{ $.Release.Name | quote }}}
    - {targetLabel: job, replacement: {{ $.Release.Name | quote }}}
    {{- end }}
    {{- with include "warmroute.metricsTokenSecret" $ }}
    authorization: {credentials: {name: {{ . | quote }}, key: token}}
    {{- end }}
{{- end }}
{{- end }}
{{- if .Values.destinationRule.enabled }}
---
# Istio calls a picker in plain text unless told otherwise, and the picker serves TLS.
apiVersion: networking.istio.io/v1
kind: DestinationRule
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  host: {{ printf "%s.%s.svc.%s" .Release.Name .Release.Namespace .Values.destinationRule.clusterDomain | quote }}
  trafficPolicy:
    portLevelSettings:
    - port: {number: 9002}
      tls: {{ toJson .Values.destinationRule.tls }}
{{- end }}
{{- with .Values.prometheusRule }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "warmroute.metadata" $ | nindent 2 }}
    {{- include "warmroute.strings" (list 4 .labels) }}
spec: {{- $.Files.Get "alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
