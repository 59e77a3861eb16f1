# One GPU for each pod: helm install --values this file. See docs/guides/helm.md.

image:
  tag: 0.1.0-gpu

# A pod that cannot use its GPU then fails, and does not serve slowly from the CPU.
device: cuda

resources:
  requests: { cpu: 4, memory: 16Gi }
  limits: { cpu: 4, memory: 16Gi, nvidia.com/gpu: 1 }

tolerations:
  - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }

# An old pod gives up its GPU first. An update would otherwise wait for a spare one.
strategy:
  rollingUpdate: { maxUnavailable: 1, maxSurge: 0 }
