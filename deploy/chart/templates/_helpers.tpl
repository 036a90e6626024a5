{{- define "warmroute.labels" -}}
app.kubernetes.io/name: warmroute
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "warmroute.metadata" -}}
name: {{ .Release.Name | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "warmroute.labels" . | nindent 2 }}
{{- end }}

{{/* Takes an indent, and labels or annotations. Kubernetes wants even a number there as a string. */}}
{{- define "warmroute.strings" -}}
{{- range $key, $value := index . 1 }}
{{- $key | quote | nindent (first $) }}: {{ $value | quote }}
{{- end }}
{{- end }}

{{/* What the pods of the router and of Valkey have in common. */}}
{{- define "warmroute.podSettings" -}}
enableServiceLinks: false
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- with .Values.priorityClassName }}
priorityClassName: {{ . | quote }}
{{- end }}
securityContext: {{ toJson .Values.podSecurityContext }}
{{- end }}

{{/* What all containers have in common. */}}
{{- define "warmroute.containerSettings" -}}
securityContext: {{ toJson .Values.securityContext }}
{{- with .Values.imagePullPolicy }}
imagePullPolicy: {{ . }}
{{- end }}
{{- end }}

{{/* Where only a limit is given, Kubernetes requests that. A larger request would be refused. */}}
{{- define "warmroute.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- $requests := $resources.requests | default dict }}
{{- $workers := int .Values.workers }}
{{- range $name, $amount := dict "cpu" (toString $workers) "memory" (printf "%dGi" $workers) }}
{{- if not (or (hasKey $requests $name) (hasKey ($resources.limits | default dict) $name)) }}
{{- $_ := set $requests $name $amount }}
{{- end }}
{{- end }}
{{- set $resources "requests" $requests | toJson -}}
{{- end }}

{{- define "warmroute.serviceAccount" -}}
{{- .Values.serviceAccount.name | default .Release.Name | quote -}}
{{- end }}

{{/* Not empty if a gateway outside the pod calls the picker. */}}
{{- define "warmroute.forGateway" -}}
{{- if and (eq .Values.mode "picker") (not .Values.envoy.enabled) }}true{{ end -}}
{{- end }}

{{/* Not empty if the chart runs the store itself. */}}
{{- define "warmroute.runsValkey" -}}
{{- if and .Values.valkey.enabled (not (or .Values.store.url .Values.store.secret)) }}true{{ end -}}
{{- end }}

{{- define "warmroute.hasStore" -}}
{{- if or .Values.valkey.enabled .Values.store.url .Values.store.secret }}true{{ end -}}
{{- end }}

{{/* The mistakes that values.schema.json cannot see, because each takes several values. */}}
{{- define "warmroute.check" -}}
{{- $v := .Values }}
{{- if not (or $v.pool.name $v.pool.selector) }}{{ fail "set pool.name or pool.selector" }}{{ end }}
{{- if and $v.pool.create (not (and $v.pool.name $v.pool.selector)) }}{{ fail "pool.create needs pool.name and pool.selector" }}{{ end }}
{{- if and $v.pool.name $v.pool.selector (not $v.pool.create) }}{{ fail "an existing pool has its own selector: remove pool.selector, or set pool.create" }}{{ end }}
{{- $sharesState := or $v.teams.secret $v.adapters.dir $v.adapters.list }}
{{- if and $sharesState (gt (int $v.replicas) 1) (not (include "warmroute.hasStore" .)) }}{{ fail "teams or adapters with several replicas need a store: without one, limits multiply and replicas unload each other's adapters" }}{{ end }}
{{- if and $v.store.url $v.store.secret }}{{ fail "set store.url or store.secret, not both" }}{{ end }}
{{- if and $v.valkey.passwordSecret (not (include "warmroute.runsValkey" .)) }}{{ fail "valkey.passwordSecret is for the chart's own Valkey. Put the password of yours in the URL of store.secret" }}{{ end }}
{{- if and $v.recording.volume (not $v.recording.enabled) }}{{ fail "recording.volume needs recording.enabled" }}{{ end }}
{{- if not (or $v.serviceAccount.create $v.serviceAccount.name) }}{{ fail "without serviceAccount.create, set serviceAccount.name" }}{{ end }}
{{- if and $v.networkPolicy.clients (include "warmroute.forGateway" .) }}{{ fail "a picker has no clients of its own: list its callers in networkPolicy.gateways" }}{{ end }}
{{- if and (ne (int $v.service.port) 8080) (include "warmroute.forGateway" .) }}{{ fail "service.port is for clients. A picker's port is always 9002" }}{{ end }}
{{- if and $v.envoy.enabled (ne $v.mode "picker") }}{{ fail "envoy.enabled needs mode picker" }}{{ end }}
{{- if and $v.destinationRule.enabled (not (include "warmroute.forGateway" .)) }}{{ fail "destinationRule.enabled needs mode picker, without envoy.enabled" }}{{ end }}
{{- end }}
