# No image is published. Build the two targets of deploy/Dockerfile and push them to your own registry.
images:
  agent: rankwatch-agent
  server: rankwatch-server
  # Default: the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# Separates the jobs of clusters that share a Kafka, and labels their alerts.
cluster: ""
# How people reach the console, for the links in anomalies, alerts and boards. Default: a port-forward.
publicUrl: ""
# The text of a thresholds file: see docs/reference/thresholds.md.
thresholds: ""

kafka:
  # Required: HOST:PORT of the bootstrap servers, separated by commas.
  servers: ""
  # TLS, trusting the system's authorities.
  tls: false
  # TLS, trusting `ca.crt` in this Secret.
  caSecret: ""
  # Presents `tls.crt` and `tls.key` of this Secret.
  certificateSecret: ""
  # SASL, with `password` of passwordSecret.
  user: ""
  passwordSecret: ""
  mechanism: SCRAM-SHA-512

influx:
  # Optional. The boards' panels of ranks and stages need it.
  url: ""
  database: rankwatch
  # Has `ca.crt`.
  caSecret: ""
  # 1.x, with `password` of passwordSecret.
  user: ""
  passwordSecret: ""
  # 2.x, with `token` of tokenSecret. 3.x needs only the token.
  org: ""
  tokenSecret: ""

tls:
  # Turn it off only where a mesh encrypts the traffic. Tokens are needed either way.
  enabled: true
  # Has `tls.crt`, `tls.key` and `ca.crt`, as cert-manager writes them. Default: the chart makes its own.
  existingSecret: ""
  # Further host names for the certificate that the chart makes at its first install.
  extraNames: []

tokens:
  # Has `tokens` (see docs/how-to/secure-a-fleet.md), and under `agent` and `read` one of its tokens with that right.
  # Default: the chart makes `admin`, `read`, `agent` and `otlp`.
  existingSecret: ""

agent:
  enabled: true
  # The default for pods without an annotation: ondemand, periodic or continuous. With "off", no pod can ask
  # for profiling.
  profilingMode: ondemand
  # Watch only pods with rankwatch.io/profiling-enabled: "true".
  annotatedOnly: false
  includeNamespaces: []
  excludeNamespaces: []
  # `nvidia`, where that is not the nodes' default runtime.
  runtimeClassName: ""
  # For a runtime that gives GPUs only to privileged containers, or to those that request one.
  privileged: false
  # The spool, captures not yet sent, and the `detach` switch.
  hostDataDir: /var/lib/rankwatch
  priorityClassName: ""
  nodeSelector: {}
  affinity: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
  maxUnavailable: 10%
  # Set no CPU limit: an agent that is throttled while it attaches keeps a rank paused.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  extraArgs: []
  extraEnv: []

gateway:
  replicas: 2
  serviceType: ClusterIP
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {cpu: "2", memory: 1Gi}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  extraArgs: []
  extraEnv: []

processor:
  # At most as many as rankwatch.events has partitions.
  replicas: 2
  resources:
    requests: {cpu: 500m, memory: 1Gi}
    limits: {cpu: "2", memory: 4Gi}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  extraArgs: []
  extraEnv: []

console:
  serviceType: ClusterIP
  # Capture the culprits of an anomaly and name the line of code: see docs/how-to/find-root-causes.md.
  diagnose: false
  webhook:
    # Has `url`.
    urlSecret: ""
    format: json
  storage:
    # By default captures take up to 20 GB, and series 2 GB. The claim outlives `helm uninstall`.
    size: 30Gi
    storageClassName: ""
    existingClaim: ""
  # It analyses two captures at a time, each in up to 4 GiB.
  resources:
    requests: {cpu: 250m, memory: 1Gi}
    limits: {cpu: "3", memory: 10Gi}
  nodeSelector: {}
  affinity: {}
  tolerations: []
  extraArgs: []
  extraEnv: []

# These two need the Prometheus Operator, and the labels by which your Prometheus selects them.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
prometheusRule:
  enabled: false
  # Without them, only the recording rules are installed, and nothing can page.
  alerts: true
  # Where your copy of docs/runbooks.md is served.
  runbookUrl: ""
  labels: {}

# ConfigMaps for Grafana's sidecar.
dashboards:
  enabled: false
  labels: {grafana_dashboard: "1"}
  annotations: {}
