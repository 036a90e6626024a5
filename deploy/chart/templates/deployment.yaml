{{- include "warmroute.check" . }}
{{- $v := .Values }}
{{- $drain := add $v.drainDelaySeconds $v.drainTimeoutSeconds }}
{{- $listsAdapters := kindIs "slice" $v.adapters.list }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "warmroute.metadata" . | nindent 2 }}
spec:
  replicas: {{ $v.replicas }}
  minReadySeconds: {{ int $v.minReadySeconds }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "warmroute.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "warmroute.labels" . | nindent 8 }}
        {{- include "warmroute.strings" (list 8 $v.podLabels) }}
      annotations:
        checksum/config: {{ include (print .Template.BasePath "/config.yaml") . | sha256sum | quote }}
        checksum/secrets: {{ include "warmroute.generated" . | sha256sum | quote }}
        {{- include "warmroute.strings" (list 8 $v.podAnnotations) }}
    spec:
      serviceAccountName: {{ include "warmroute.serviceAccount" . }}
      # The router watches pods, even under an account that mounts no token by default.
      automountServiceAccountToken: true
      terminationGracePeriodSeconds: {{ add $drain 5 }}
      {{- include "warmroute.podSettings" . | nindent 6 }}
      affinity: {{ toJson $v.affinity }}
      topologySpreadConstraints: {{ toJson $v.topologySpreadConstraints }}
      containers:
      - name: warmroute
        image: {{ $v.image | quote }}
        command: [warmroute]
        args:
        - {{ ternary "epp" "serve" (eq $v.mode "picker") }}
        - --pool-namespace={{ .Release.Namespace }}
        {{- if $v.pool.name }}
        - --pool-name={{ $v.pool.name }}
        {{- else }}
        {{- $terms := list }}
        {{- range $key, $value := $v.pool.selector }}{{ $terms = append $terms (print $key "=" $value) }}{{ end }}
        - --endpoint-selector={{ join "," $terms }}
        - --endpoint-target-ports={{ join "," $v.pool.targetPorts }}
        {{- end }}
        - --workers={{ $v.workers }}
        {{- if include "warmroute.hasStore" . }}
        - --store-channel=warmroute:{{ .Release.Namespace }}/{{ .Release.Name }}
        {{- end }}
        - --drain-delay={{ $v.drainDelaySeconds }}s
        - --drain-timeout={{ $v.drainTimeoutSeconds }}s
        {{- with $v.ttftTargetMs }}
        - --ttft-target-ms={{ . }}
        {{- end }}
        {{- with $v.tpotTargetMs }}
        - --tpot-target-ms={{ . }}
        {{- end }}
        {{- if $v.autoscaling.targets }}
        - --server-startup-time={{ $v.autoscaling.startupSeconds }}s
        {{- end }}
        {{- if $v.config }}
        - --config-file=/etc/warmroute/config.yaml
        {{- end }}
        {{- with $v.adapters.dir }}
        - {{ print "--adapters-dir=" . | quote }}
        {{- end }}
        {{- if $listsAdapters }}
        - --adapters-file=/etc/warmroute-adapters/adapters.yaml
        {{- end }}
        {{- if $v.teams.secret }}
        - --teams-file=/etc/warmroute-teams/teams.yaml
        {{- end }}
        {{- if $v.recording.enabled }}
        - --record=/recordings
        - --record-max-bytes={{ $v.recording.maxSize }}
        {{- end }}
        {{- if $v.envoy.enabled }}
        - --secure-serving=false
        {{- end }}
        {{- range $v.extraArgs }}
        - {{ . | quote }}
        {{- end }}
        env:
        - {name: WARMROUTE_HOST, value: {{ ternary "127.0.0.1" "*" $v.envoy.enabled | quote }}}
        - {name: WARMROUTE_METRICS_HOST, value: "*"}
        {{- if $v.store.secret }}
        - name: WARMROUTE_STORE
          valueFrom: {secretKeyRef: {name: {{ $v.store.secret | quote }}, key: url}}
        {{- else if $v.store.url }}
        - {name: WARMROUTE_STORE, value: {{ $v.store.url | quote }}}
        {{- else if $v.valkey.enabled }}
        - name: VALKEY_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ include "warmroute.valkeyPasswordSecret" . | quote }}, key: password}}
        - {name: WARMROUTE_STORE, value: "valkey://:$(VALKEY_PASSWORD)@{{ .Release.Name }}-valkey:6379"}
        {{- end }}
        {{- with include "warmroute.storeKeysSecret" . }}
        - name: WARMROUTE_STORE_KEYS
          valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: keys}}
        {{- end }}
        {{- with include "warmroute.metricsTokenSecret" . }}
        - name: WARMROUTE_METRICS_TOKEN
          valueFrom: {secretKeyRef: {name: {{ . | quote }}, key: token}}
        {{- end }}
        {{- range $v.extraEnv }}
        - {{ toJson . }}
        {{- end }}
        envFrom: {{ toJson $v.extraEnvFrom }}
        ports:
        - {name: metrics, containerPort: 9090}
        {{- if eq $v.mode "standalone" }}
        - {name: http, containerPort: 8080}
        {{- else if not $v.envoy.enabled }}
        - {name: grpc, containerPort: 9002}
        {{- end }}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
          failureThreshold: 6
        readinessProbe:
          {{- if include "warmroute.forGateway" . }}
          grpc: {port: 9003, service: readiness}
          {{- else }}
          httpGet: {path: /readyz, port: metrics}
          {{- end }}
          periodSeconds: 2
        resources: {{ include "warmroute.resources" . }}
        {{- include "warmroute.containerSettings" . | nindent 8 }}
        volumeMounts:
        - {name: config, mountPath: /etc/warmroute}
        - {name: tmp, mountPath: /tmp}
        {{- if $v.teams.secret }}
        - {name: teams, mountPath: /etc/warmroute-teams, readOnly: true}
        {{- end }}
        {{- with $v.adapters.dir }}
        - {name: adapters, mountPath: {{ . | quote }}}
        {{- end }}
        {{- if $listsAdapters }}
        - {name: adapters-file, mountPath: /etc/warmroute-adapters}
        {{- end }}
        {{- if $v.recording.enabled }}
        - {name: recordings, mountPath: /recordings}
        {{- end }}
        {{- range $v.extraVolumeMounts }}
        - {{ toJson . }}
        {{- end }}
      {{- if $v.envoy.enabled }}
      # As an init container that keeps running, it is stopped only after the picker has drained.
      initContainers:
      - name: envoy
        restartPolicy: Always
        image: {{ $v.envoy.image | quote }}
        args: [--config-path, /etc/warmroute/envoy.yaml, --disable-hot-restart, --concurrency, {{ mul 2 $v.workers | quote }}]
        ports:
        - {name: http, containerPort: 8081}
        readinessProbe:
          tcpSocket: {port: http}
          periodSeconds: 2
        {{- if not $v.envoy.replyBodies }}
        # The picker may not know of every open reply.
        lifecycle:
          preStop: {sleep: {seconds: {{ $v.drainTimeoutSeconds }}}}
        {{- end }}
        resources: {{ toJson $v.envoy.resources }}
        {{- include "warmroute.containerSettings" . | nindent 8 }}
        volumeMounts:
        - {name: config, mountPath: /etc/warmroute}
      {{- end }}
      volumes:
      - {name: config, configMap: {name: {{ .Release.Name | quote }}}}
      - {name: tmp, emptyDir: {sizeLimit: {{ $v.tmpSizeLimit | quote }}}}
      {{- with $v.teams.secret }}
      - {name: teams, secret: {secretName: {{ . | quote }}}}
      {{- end }}
      {{- if $v.adapters.dir }}
      - {{ merge (dict "name" "adapters") $v.adapters.volume | toJson }}
      {{- end }}
      {{- if $listsAdapters }}
      - {name: adapters-file, configMap: {name: {{ print .Release.Name "-adapters" | quote }}}}
      {{- end }}
      {{- if $v.recording.enabled }}
      {{- /* No sizeLimit: the router caps each file, and a pod that passes the limit is evicted. */}}
      - {{ merge (dict "name" "recordings") ($v.recording.volume | default (dict "emptyDir" dict)) | toJson }}
      {{- end }}
      {{- range $v.extraVolumes }}
      - {{ toJson . }}
      {{- end }}
