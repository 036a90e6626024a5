{{- $v := .Values }}
{{- if and (include "warmroute.hasStore" .) (not $v.store.keysSecret) }}
{{ include "warmroute.randomSecret" (list . (include "warmroute.storeKeysSecret" .) "keys") }}
{{- end }}
{{- if and $v.teams.secret (not $v.metricsToken.secret) }}
{{ include "warmroute.randomSecret" (list . (include "warmroute.metricsTokenSecret" .) "token") }}
{{- end }}
