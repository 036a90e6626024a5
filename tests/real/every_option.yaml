# Each of the chart's values, set to something other than its default where they can go together.
image: registry.example/warmroute:0.3.0
imagePullPolicy: Always
imagePullSecrets: [{name: registry}]
mode: picker
pool: {name: pool, create: true, selector: {app: vllm}, targetPorts: [8000, 8001]}
ttftTargetMs: 2000
tpotTargetMs: 50
config: |
  apiVersion: inference.networking.x-k8s.io/v1alpha1
  kind: EndpointPickerConfig
  plugins: [{type: risk-picker}]
adapters:
  dir: /adapters
  volume: {persistentVolumeClaim: {claimName: adapters}}
  list: [{name: sql, path: /adapters/sql-v1, baseModel: base, minCopies: 2}]
teams: {secret: teams}
metricsToken: {secret: mine}
workers: 4
replicas: 2
resources: {limits: {memory: 8Gi}}
valkey:
  image: registry.example/valkey:9
  passwordSecret: mine
  resources: {limits: {memory: 512Mi}}
  podAnnotations: {example.com/owner: store}
  podLabels: {tier: store}
store: {keysSecret: mine}
minReadySeconds: 60
drainDelaySeconds: 10
drainTimeoutSeconds: 1800
recording: {enabled: true, maxSize: 1Gi, volume: {persistentVolumeClaim: {claimName: recordings}}}
envoy:
  enabled: true
  image: registry.example/envoy:1
  address: 0.0.0.0
  replyBodies: false
  resources: {requests: {cpu: 500m}}
serviceMonitor: {enabled: true, interval: 5s, labels: {release: prometheus}}
prometheusRule: {enabled: true, labels: {release: prometheus}}
autoscaling:
  prometheus: http://prometheus:9090
  startupSeconds: 300
  seriesLabels: {job: router}
  authModes: bearer
  authenticationRef: token
  targets:
  - {name: vllm, model: base, role: both, minReplicas: 0, maxReplicas: 8, apiVersion: apps/v1, kind: StatefulSet}
networkPolicy:
  clients: [{podSelector: {matchLabels: {app: agent}}}]
  otherPorts: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
service:
  type: LoadBalancer
  port: 80
  annotations: {example.com/internal: true}
  labels: {tier: front}
  nodePort: 30080
  externalTrafficPolicy: Local
  loadBalancerClass: example.com/internal
  loadBalancerSourceRanges: [10.0.0.0/8]
serviceAccount: {name: routing, annotations: {example.com/role: reader}}
extraArgs: [--access-log=-, --cert-path=/tls]
extraEnv: [{name: TZ, value: UTC}]
extraEnvFrom: [{secretRef: {name: router-env}}]
extraVolumeMounts: [{name: tls, mountPath: /tls, readOnly: true}]
extraVolumes: [{name: tls, secret: {secretName: tls}}]
tmpSizeLimit: 2Gi
podAnnotations: {prometheus.io/port: 9090}
podLabels: {team: ml}
topologySpreadConstraints:
- maxSkew: 1
  topologyKey: topology.kubernetes.io/zone
  whenUnsatisfiable: ScheduleAnyway
  labelSelector: {matchLabels: {app.kubernetes.io/name: warmroute}}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms: [{matchExpressions: [{key: gpu, operator: DoesNotExist}]}]
nodeSelector: {pool: cpu}
tolerations: [{key: routers, operator: Exists}]
priorityClassName: serving
podSecurityContext: {runAsUser: 1000, fsGroup: 1000}
securityContext: {runAsGroup: 1000}
