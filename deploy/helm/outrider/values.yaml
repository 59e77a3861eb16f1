# See docs/guides/helm.md.

image:
  repository: outrider # where you pushed it
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# A hub id, or a path under /models.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
# A draft model or head, auto for a known pair, or none. Empty leaves it to the flags below.
draft: auto
# What replies and metrics call the model. Empty means the same as `model`.
servedModelName: ""
# cpu or cuda. Empty takes a GPU if the pod and the image have what that needs: see values-gpu.yaml.
device: ""
# More flags, which may be vLLM's or llama.cpp's. They come last, so they win.
extraArgs: []
extraEnv: []

# For each, give a value for the chart to keep in a Secret, or name a Secret of your own.
hfToken:
  value: ""
  existingSecret: ""
  key: HF_TOKEN
apiKey:
  value: ""
  existingSecret: ""
  key: OUTRIDER_API_KEY

# Downloads, packed weights and kernels. Without a claim they last as long as the pod.
cache:
  persistent: false
  existingClaim: ""
  size: 20Gi
  storageClass: ""
  # Also say this of an existing claim. ReadWriteOnce holds all replicas to one node.
  accessMode: ReadWriteOnce

# A claim with models of your own, mounted read-only at /models.
models:
  existingClaim: ""

# null leaves the number to an autoscaler.
replicaCount: 1
strategy:
  type: RollingUpdate
  rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }

# The threads and the pool of keys and values are sized from the limits.
resources:
  requests: { cpu: 2, memory: 4Gi }
  limits: { cpu: 2, memory: 4Gi }

# How long a pod may take to download, compile and pack.
startupSeconds: 1800

drain:
  # A pod that is told to stop takes requests for this long, until routers have dropped it.
  delaySeconds: 5
  # Replies under way then get this long.
  timeoutSeconds: 120

containerPort: 8000
service:
  type: ClusterIP
  port: 8000
  annotations: {}

podDisruptionBudget:
  enabled: false
  maxUnavailable: 1

# Needs the Prometheus Operator.
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Needs the Gateway API Inference Extension, and an endpoint picker that you run.
inferencePool:
  enabled: false
  endpointPicker:
    name: "" # its Service
    port: 9002
    failureMode: FailOpen

podLabels: {}
podAnnotations: {}
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: { type: RuntimeDefault }
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
extraVolumes: []
extraVolumeMounts: []
runtimeClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints: []
