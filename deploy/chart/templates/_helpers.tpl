{{- define "warmroute.labels" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "warmroute.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "warmroute.labels" . | nindent 2 }}
{{- end }}

{{- define "warmroute.restricted" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* Not empty if a gateway outside the pod calls the picker. */}}
{{- define "warmroute.forGateway" -}}
{{- if and (eq .Values.mode "picker") (not .Values.envoy.enabled) }}true{{ end -}}
{{- end }}

{{- define "warmroute.check" -}}
{{- $v := .Values }}
{{- if not (has $v.mode (list "standalone" "picker")) }}{{ fail "mode must be standalone or picker" }}{{ end }}
{{- if not (or $v.pool.name $v.pool.selector) }}{{ fail "set pool.name or pool.selector" }}{{ end }}
{{- if and $v.pool.create (not (and $v.pool.name $v.pool.selector)) }}{{ fail "pool.create needs pool.name and pool.selector" }}{{ end }}
{{- if and $v.pool.name $v.pool.selector (not $v.pool.create) }}{{ fail "an existing pool has its own selector: remove pool.selector, or set pool.create" }}{{ end }}
{{- if and $v.envoy.enabled (ne $v.mode "picker") }}{{ fail "envoy.enabled needs mode picker" }}{{ end }}
{{- if and $v.destinationRule.enabled (not (include "warmroute.forGateway" .)) }}{{ fail "destinationRule.enabled needs mode picker, without envoy.enabled" }}{{ end }}
{{- end }}
