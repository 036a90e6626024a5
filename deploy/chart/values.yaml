# standalone: the router is the proxy, on port 8080.
# picker: a gateway's endpoint picker on port 9002, or with envoy.enabled, Envoy's on port 8080.
mode: standalone

# Build it from the Dockerfile; none is published.
image: warmroute:0.3.0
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

workers: 1
replicas: 1
# Needed for more than one replica: a Valkey or Redis URL, or a Secret that has one under "url".
store:
  url: ""
  secret: ""
  # A Secret with the keys that encrypt what replicas share, one a line, under "keys".
  # Without one, the chart makes a key.
  keysSecret: ""

drainDelaySeconds: 5
# As long as the router lets an answer take. A pod ends as soon as its requests have.
drainTimeoutSeconds: 600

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

# For mode picker without envoy.enabled: who may call the picker, as a NetworkPolicy's `from`.
networkPolicy:
  enabled: true
  # The pods of the Gateways in the release's namespace.
  gateways:
  - podSelector:
      matchExpressions: [{key: gateway.networking.k8s.io/gateway-name, operator: Exists}]

extraArgs: []
extraEnv: []
resources:
  requests: {cpu: "1", memory: 1Gi}
nodeSelector: {}
tolerations: []
affinity: {}
