# The chart's values with every option on, and nothing left at a default that could hide a mistake.
image: { repository: mine/outrider, tag: "7", pullPolicy: Always }
imagePullSecrets: [{ name: pull }]
model: /models/main.gguf
draft: /models/draft.gguf
servedModelName: main
extraArgs: [--kv-cache-tokens, 2000000, --min-survival, 0.25, --log-format, json]
extraEnv: [{ name: OUTRIDER_THREADS, value: "1" }]
hfToken: { value: a-test-token }
apiKey: { existingSecret: keys, key: first }
cache: { persistent: true, size: 50Gi, storageClass: fast }
models: { existingClaim: models }
replicaCount: 2
startupSeconds: 600
drain: { delaySeconds: 10, timeoutSeconds: 300 }
containerPort: 8123
service: { type: NodePort, port: 80, annotations: { team: search } }
podDisruptionBudget: { enabled: true, maxUnavailable: 50% }
serviceMonitor: { enabled: true, labels: { release: prometheus } }
inferencePool: { enabled: true, endpointPicker: { name: picker } }
podLabels: { team: search }
podAnnotations: { team: search }
extraVolumes: [{ name: control, configMap: { name: control } }]
extraVolumeMounts: [{ name: control, mountPath: /control }]
nodeSelector: { kubernetes.io/arch: amd64 }
tolerations: [{ key: inference, operator: Exists }]
affinity:
  podAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - { topologyKey: topology.kubernetes.io/zone, labelSelector: { matchLabels: { app: shop } } }
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: topology.kubernetes.io/zone
    whenUnsatisfiable: ScheduleAnyway
    labelSelector: { matchLabels: { team: search } }
