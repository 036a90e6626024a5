# See docs/guides/kubernetes.md. values.schema.json refuses any key that is not listed here.

# standalone: the router is the proxy, on port 8080.
# picker: a gateway's endpoint picker on port 9002, or with envoy.enabled, Envoy's on port 8080.
mode: standalone

# Build it from the Dockerfile; none is published.
image: warmroute:0.3.0
imagePullPolicy: ""
imagePullSecrets: []

pool:
  # An existing InferencePool, or the one to create. Without a name, pods go by the selector alone.
  name: ""
  create: false
  selector: {}
  targetPorts: [8000]

ttftTargetMs: null
tpotTargetMs: null
# An EndpointPickerConfig, as text. Without one, the default policy runs.
config: ""

# LoRA adapters; see docs/guides/adapters.md.
adapters:
  # A folder of adapters, and the volume to mount there, such as
  # {persistentVolumeClaim: {claimName: adapters}}. The model servers mount it at the same path.
  dir: ""
  volume: {}
  # Entries of an adapters file. Changes apply without a restart. null is for no such file.
  list: null

# A Secret that has a teams file under "teams.yaml"; see docs/guides/teams.md.
teams:
  secret: ""
# A Secret that has a token under "token". /metrics then requires it, and the ServiceMonitor sends it.
# With teams and without one, the chart makes a token.
metricsToken:
  secret: ""

# Processes in each pod. Each uses one core.
workers: 1
replicas: 1
# Of the router's container. CPU and memory that you leave out are requested for each worker:
# one core and 1Gi.
resources: {}

# Through a store, replicas share what they know, and a new pod learns it from the one it replaces.
# The chart runs a Valkey for that, unless `store` names your own. It keeps no data, so has no volume.
valkey:
  enabled: true
  image: valkey/valkey:9.1.0-alpine
  # A Secret that has a password of letters and digits under "password". Without one, the chart
  # makes a password.
  passwordSecret: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  podAnnotations: {}
  podLabels: {}
store:
  # Your own Valkey or Redis: its URL, or a Secret that has the URL under "url".
  url: ""
  secret: ""
  # A Secret with the keys that encrypt what replicas share, one a line, under "keys".
  # Without one, the chart makes a key.
  keysSecret: ""

# How long an old pod keeps running beside its successor, which meanwhile learns the servers' speeds
# and the agents' habits from its requests.
minReadySeconds: 30
# How long a stopping pod still accepts requests, while Services and gateways notice.
drainDelaySeconds: 5
# As long as the router lets an answer take. A pod ends as soon as its requests have.
drainTimeoutSeconds: 600

# Each start of a router writes a new file in /recordings; see docs/reference/recordings.md.
recording:
  enabled: false
  maxSize: 256Mi
  # Such as {persistentVolumeClaim: {claimName: recordings}}. Without one, files go with their pod.
  volume: {}

envoy:
  enabled: false
  image: envoyproxy/envoy:distroless-v1.40.2
  # IPv4 and IPv6. On nodes whose kernel lacks IPv6, use 0.0.0.0.
  address: "::"
  # false is cheaper; see docs/guides/envoy.md.
  replyBodies: true
  resources: {}

# For the Prometheus Operator. Its Prometheus may select monitors by their labels.
serviceMonitor:
  enabled: false
  interval: 10s
  labels: {}

# The rules of alerts.yaml. They cover every router that one Prometheus scrapes, so enable them once.
prometheusRule:
  enabled: false
  labels: {}

# KEDA ScaledObjects that size the model servers; see docs/guides/autoscaling.md.
autoscaling:
  # The address of a Prometheus that scrapes the router, as KEDA reaches it.
  prometheus: ""
  # How long a new model server takes to be ready.
  startupSeconds: 120
  # Labels that pick this release's series. null is its namespace and service, which a
  # ServiceMonitor adds.
  seriesLabels: null
  # For a Prometheus that wants credentials: KEDA's authModes, and a TriggerAuthentication's name.
  authModes: ""
  authenticationRef: ""
  # One for each workload of model servers. name, model and maxReplicas are needed:
  # - {name: vllm, model: Qwen/Qwen3-32B, maxReplicas: 16, minReplicas: 1, role: both,
  #    apiVersion: apps/v1, kind: Deployment}
  targets: []

# For an Istio gateway. The picker's certificate is self-signed unless you give it one.
destinationRule:
  enabled: false
  clusterDomain: cluster.local
  tls: {mode: SIMPLE, insecureSkipVerify: true}

# Only the release's routers may reach its Valkey. Each list below is a NetworkPolicy's `from`.
networkPolicy:
  enabled: true
  # Who may send requests to the router or its Envoy. Empty is anyone.
  clients: []
  # Who may reach the metrics port, and any port that a config opens for KV events. Empty is anyone.
  otherPorts: []
  # For mode picker without envoy.enabled: who may call the picker. By default, the pods of the
  # Gateways in the release's namespace.
  gateways:
  - podSelector:
      matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]

service:
  # With NodePort or LoadBalancer, the metrics port moves to a Service of its own, RELEASE-metrics,
  # which stays inside the cluster.
  type: ClusterIP
  # For clients. A picker's is always 9002.
  port: 8080
  annotations: {}
  labels: {}
  nodePort: null
  externalTrafficPolicy: ""
  loadBalancerClass: ""
  loadBalancerSourceRanges: []

serviceAccount:
  # false uses an existing one. The chart binds its Role to it either way.
  create: true
  # By default, the release's name.
  name: ""
  annotations: {}

# With several replicas, evictions stop one at a time.
podDisruptionBudget:
  enabled: true

# For the router's container.
extraArgs: []
extraEnv: []
extraEnvFrom: []
extraVolumeMounts: []

# For the router's pods.
extraVolumes: []
# /tmp is the only other place that the router can write to.
tmpSizeLimit: 512Mi
podAnnotations: {}
podLabels: {}
topologySpreadConstraints: []
# Valkey's pod takes only its nodeAffinity.
affinity: {}

# For Valkey's pod too.
nodeSelector: {}
tolerations: []
priorityClassName: ""
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  seccompProfile: {type: RuntimeDefault}
# Of every container.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
