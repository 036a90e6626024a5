{{- define "warmroute.valkeyLabels" -}}
app.kubernetes.io/name: warmroute-valkey
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "warmroute.valkeyMetadata" -}}
name: {{ print .Release.Name "-valkey" | quote }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "warmroute.valkeyLabels" . | nindent 2 }}
{{- end }}

{{- if include "warmroute.runsValkey" . }}
{{- $v := .Values }}
{{- /* The pod names no version of the router or the chart, so it runs on through their upgrades. */}}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.valkeyMetadata" . | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels: {{- include "warmroute.valkeyLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmroute.valkeyLabels" . | nindent 8 }}
        {{- include "warmroute.strings" (list 8 $v.valkey.podLabels) }}
      annotations:
        checksum/password: {{ pick (include "warmroute.generated" . | fromJson) "password" | toJson | sha256sum | quote }}
        {{- include "warmroute.strings" (list 8 $v.valkey.podAnnotations) }}
    spec:
      automountServiceAccountToken: false
      {{- include "warmroute.podSettings" . | nindent 6 }}
      affinity: {{ pick ($v.affinity | default dict) "nodeAffinity" | toJson }}
      containers:
      - name: valkey
        image: {{ $v.valkey.image | quote }}
        command: [valkey-server]
        args: [--save, "", --appendonly, "no", --requirepass, $(VALKEY_PASSWORD)]
        env:
        - name: VALKEY_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ include "warmroute.valkeyPasswordSecret" . | quote }}, key: password}}
        ports:
        - {name: valkey, containerPort: 6379}
        livenessProbe:
          tcpSocket: {port: valkey}
        readinessProbe:
          tcpSocket: {port: valkey}
          periodSeconds: 2
        resources: {{ toJson $v.valkey.resources }}
        {{- include "warmroute.containerSettings" . | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "warmroute.valkeyMetadata" . | nindent 2 }}
spec:
  selector: {{- include "warmroute.valkeyLabels" . | nindent 4 }}
  ports:
  - {name: valkey, port: 6379, appProtocol: tcp}
{{- if $v.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "warmroute.valkeyMetadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels: {{- include "warmroute.valkeyLabels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
  - from:
    - podSelector:
        matchLabels: {{- include "warmroute.labels" . | nindent 10 }}
    ports: [{port: 6379}]
{{- end }}
{{- end }}
