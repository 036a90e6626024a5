{{/* The names of three Secrets, the user's or else the chart's own. Empty if there is none. */}}
{{- define "warmroute.storeKeysSecret" -}}
{{- if include "warmroute.hasStore" . }}{{ .Values.store.keysSecret | default (print .Release.Name "-store-keys") }}{{ end -}}
{{- end }}

{{- define "warmroute.valkeyPasswordSecret" -}}
{{- if include "warmroute.runsValkey" . }}{{ .Values.valkey.passwordSecret | default (print .Release.Name "-valkey") }}{{ end -}}
{{- end }}

{{- define "warmroute.metricsTokenSecret" -}}
{{- .Values.metricsToken.secret | default (ternary (print .Release.Name "-metrics-token") "" (not (empty .Values.teams.secret))) -}}
{{- end }}

{{/*
The Secrets that the chart makes, as JSON: {KEY: {name, value}}. An upgrade keeps each value that the
cluster has. They are made once and kept in .Values, so that every template sees the same ones.
*/}}
{{- define "warmroute.generated" -}}
{{- $v := .Values }}
{{- if not (hasKey $v "generated") }}
{{- $names := dict }}
{{- if not $v.store.keysSecret }}{{ $_ := set $names "keys" (include "warmroute.storeKeysSecret" .) }}{{ end }}
{{- if not $v.valkey.passwordSecret }}{{ $_ := set $names "password" (include "warmroute.valkeyPasswordSecret" .) }}{{ end }}
{{- if not $v.metricsToken.secret }}{{ $_ := set $names "token" (include "warmroute.metricsTokenSecret" .) }}{{ end }}
{{- $_ := set $v "generated" dict }}
{{- range $key, $name := $names }}
{{- if $name }}
{{- $value := dig "data" $key (randAlphaNum 48 | b64enc) (lookup "v1" "Secret" $.Release.Namespace $name) }}
{{- $_ := set $v.generated $key (dict "name" $name "value" $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $v.generated -}}
{{- end }}
