{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "warmroute.serviceAccount" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "warmroute.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations: {{- include "warmroute.strings" (list 4 .) }}
  {{- end }}
---
{{- end }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
rules:
- {apiGroups: [""], resources: [pods], verbs: [list, watch]}
{{- with .Values.pool.name }}
- apiGroups: [inference.networking.k8s.io]
  resources: [inferencepools]
  resourceNames: [{{ . | quote }}]
  verbs: [list, watch]
- apiGroups: [llm-d.ai, inference.networking.x-k8s.io]
  resources: [inferenceobjectives, inferencemodelrewrites]
  verbs: [list, watch]
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name | quote }}}
subjects:
- {kind: ServiceAccount, name: {{ include "warmroute.serviceAccount" . }}, namespace: {{ .Release.Namespace | quote }}}
