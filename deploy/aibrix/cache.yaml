# Holds downloads, repacked weights and compiled kernels, so that only the first pod makes them.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: opt-6-7b-cache
spec:
  # Any storage class has this mode, but it keeps all replicas on one node. To spread them, use
  # ReadWriteMany and delete the Deployment's affinity.
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 40Gi
