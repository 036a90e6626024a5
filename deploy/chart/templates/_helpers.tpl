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

{{- define "warmroute.hasStore" -}}
{{- if or .Values.store.url .Values.store.secret }}true{{ end -}}
{{- end }}

{{/* The names of two Secrets, the user's or else the chart's own. Empty if there is none. */}}
{{- define "warmroute.storeKeysSecret" -}}
{{- $own := ternary (print .Release.Name "-store-keys") "" (not (empty (include "warmroute.hasStore" .))) }}
{{- .Values.store.keysSecret | default $own -}}
{{- end }}

{{- define "warmroute.metricsTokenSecret" -}}
{{- $own := ternary (print .Release.Name "-metrics-token") "" (not (empty .Values.teams.secret)) }}
{{- .Values.metricsToken.secret | default $own -}}
{{- end }}

{{/* Takes the root, a name and a key. An upgrade keeps the value that the cluster has. */}}
{{- define "warmroute.randomSecret" -}}
{{- $root := index . 0 }}{{ $name := index . 1 }}{{ $key := index . 2 }}
{{- $existing := lookup "v1" "Secret" $root.Release.Namespace $name -}}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name | quote }}
  namespace: {{ $root.Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" $root | nindent 4 }}
data:
  {{ $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $existing | quote }}
{{- end }}

{{- define "warmroute.check" -}}
{{- $v := .Values }}
{{- if not (has $v.mode (list "standalone" "picker")) }}{{ fail "mode must be standalone or picker" }}{{ end }}
{{- if not (or $v.pool.name $v.pool.selector) }}{{ fail "set pool.name or pool.selector" }}{{ end }}
{{- if and $v.pool.create (not (and $v.pool.name $v.pool.selector)) }}{{ fail "pool.create needs pool.name and pool.selector" }}{{ end }}
{{- if and $v.pool.name $v.pool.selector (not $v.pool.create) }}{{ fail "an existing pool has its own selector: remove pool.selector, or set pool.create" }}{{ end }}
{{- $sharesState := or $v.teams.secret $v.adapters.dir $v.adapters.list }}
{{- if and $sharesState (gt (int $v.replicas) 1) (not (include "warmroute.hasStore" .)) }}{{ fail "teams or adapters with several replicas need a store: without one, limits multiply and replicas unload each other's adapters" }}{{ end }}
{{- if and $v.envoy.enabled (ne $v.mode "picker") }}{{ fail "envoy.enabled needs mode picker" }}{{ end }}
{{- if and $v.destinationRule.enabled (not (include "warmroute.forGateway" .)) }}{{ fail "destinationRule.enabled needs mode picker, without envoy.enabled" }}{{ end }}
{{- end }}
