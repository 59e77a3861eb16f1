# See docs/guides/helm.md.

image:
  repository: outrider # where you pushed it
  tag: "" # the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []
fullnameOverride: ""

# A Hugging Face model id, or a path under /models.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
# A draft model or draft head, auto for the best known, or none. Empty leaves it to the flags below.
draft: auto
# The model's name in responses and metrics. Empty means the same as `model`.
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

# Downloads, repacked weights and compiled kernels. Without a claim they last as long as the pod.
cache:
  persistent: false
  existingClaim: ""
  size: 20Gi
  storageClass: ""
  # Set this for an existing claim too. ReadWriteOnce keeps all replicas on one node.
  accessMode: ReadWriteOnce

# A claim with models of your own, mounted read-only at /models.
models:
  existingClaim: ""

# null leaves the number to an autoscaler.
replicaCount: 1
strategy:
  type: RollingUpdate
  rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }

# The thread count and the KV cache are sized from the limits.
resources:
  requests: { cpu: 2, memory: 4Gi }
  limits: { cpu: 2, memory: 4Gi }

# How long a pod may take to download the model, compile kernels and repack weights.
startupSeconds: 1800

drain:
  # A pod that is told to stop takes requests for this long, until routers have dropped it.
  delaySeconds: 5
  # Running requests then get this long to finish.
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
