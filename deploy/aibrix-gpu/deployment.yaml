- op: replace
  path: /spec/template/spec/containers/0/image
  value: outrider:0.1.0-gpu
# A pod that cannot use its GPU then fails, and does not serve slowly from the CPU.
- op: add
  path: /spec/template/spec/containers/0/args/-
  value: --device=cuda
- op: replace
  path: /spec/template/spec/containers/0/resources
  value:
    requests: { cpu: 4, memory: 16Gi }
    limits: { cpu: 4, memory: 16Gi, nvidia.com/gpu: 1 }
- op: add
  path: /spec/template/spec/tolerations
  value:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
# An old pod gives up its GPU first. An update would otherwise wait for a spare one.
- op: replace
  path: /spec/strategy/rollingUpdate
  value: { maxUnavailable: 1, maxSurge: 0 }
