{{- $a := .Values.autoscaling }}
{{- if and $a.targets (not $a.prometheus) }}{{ fail "autoscaling.targets needs autoscaling.prometheus" }}{{ end }}
{{- if and $a.targets (gt (int .Values.replicas) 1) (not (include "warmroute.hasStore" .)) }}{{ fail "autoscaling with several replicas needs a store: without one, each replica counts only its own requests" }}{{ end }}
{{- $labels := $a.seriesLabels }}
{{- if not (kindIs "map" $labels) }}
{{- if and $a.targets (not .Values.serviceMonitor.enabled) }}{{ fail "autoscaling needs serviceMonitor.enabled, or autoscaling.seriesLabels if Prometheus finds the router another way" }}{{ end }}
{{- $labels = dict "namespace" .Release.Namespace "service" .Release.Name }}
{{- end }}
{{- $release := "" }}
{{- range $key, $value := $labels }}{{ $release = printf "%s,%s=%q" $release $key (toString $value) }}{{ end }}
{{- range $number, $target := $a.targets }}
{{- $least := int (dig "minReplicas" 1 $target) }}
{{- if gt $least (int .maxReplicas) }}{{ fail (printf "autoscaling.targets[%d]: minReplicas is above maxReplicas" $number) }}{{ end }}
{{- $own := printf "max(warmroute_desired_replicas{model_name=%q,role=%q%s})" (toString .model) (.role | default "both") $release }}
{{- $first := printf "max(warmroute_desired_replicas{model_name=\"\",role=\"\"%s})" $release }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ .name | quote }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" $ | nindent 4 }}
spec:
  scaleTargetRef:
    apiVersion: {{ .apiVersion | default "apps/v1" | quote }}
    kind: {{ .kind | default "Deployment" | quote }}
    name: {{ .name | quote }}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ int .maxReplicas }}
  pollingInterval: 5
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        # The number falls slowly by itself. This only bridges a router's restart.
        scaleDown: {stabilizationWindowSeconds: 30}
  triggers:
  - type: prometheus
    metricType: AverageValue
    metadata:
      serverAddress: {{ $a.prometheus | quote }}
      # The second series is from a router that has no server to tell it the model's name.
      query: {{ printf "%s or %s" $own $first | quote }}
      threshold: "1"
      # No series is an error and not zero, so the fleet stays as it is.
      ignoreNullValues: "false"
      {{- with $a.authModes }}
      authModes: {{ . | quote }}
      {{- end }}
    {{- with $a.authenticationRef }}
    authenticationRef: {name: {{ . | quote }}}
    {{- end }}
{{- end }}
