# GLM-5.3-Flash on four nodes, each with a GPU of 80 GB and 250 GB of disk.
# It needs the LeaderWorkerSet controller.
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  name: outrider-parallel
spec:
  replicas: 1
  startupPolicy: LeaderCreated # the leader is not ready until its workers have joined
  leaderWorkerTemplate:
    size: 4
    restartPolicy: RecreateGroupOnPodRestart
    leaderTemplate:
      metadata:
        labels: { app: outrider-parallel, role: leader }
      spec:
        <<: &pod
          terminationGracePeriodSeconds: 130
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            fsGroup: 10001
            seccompProfile: { type: RuntimeDefault }
          tolerations:
            - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
          volumes:
            - { name: cache, emptyDir: {} } # each new pod downloads the model again
            - { name: tmp, emptyDir: {} }
            - { name: shm, emptyDir: { medium: Memory, sizeLimit: 1Gi } }
        containers:
          - <<: &container
              name: outrider
              image: outrider:0.1.0-gpu
              args:
                - nvidia/GLM-5.3-Flash-NVFP4
                - --draft=incoai/GLM-5.3-Flash-DFlash2 # its licence forbids commercial use
                - --served-model-name=glm
                - --tensor-parallel-size=$(LWS_GROUP_SIZE)
                - --nnodes=$(LWS_GROUP_SIZE)
                - --node-rank=$(LWS_WORKER_INDEX)
                - --master-addr=$(LWS_LEADER_ADDRESS)
                - --port=8000
                - --shutdown-timeout=120
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: { name: hf-token, key: HF_TOKEN, optional: true }
              resources:
                requests: { cpu: 4, memory: 32Gi, ephemeral-storage: 250G } # the model is 204 GB
                limits: { cpu: 4, memory: 32Gi, nvidia.com/gpu: 1 }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
              volumeMounts:
                - { name: cache, mountPath: /cache }
                - { name: tmp, mountPath: /tmp }
                - { name: shm, mountPath: /dev/shm }
            ports:
              - { name: http, containerPort: 8000 }
            startupProbe: # two hours, since the leader and then the workers download the model
              httpGet: { path: /health, port: http }
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 720
            readinessProbe:
              httpGet: { path: /health, port: http }
              periodSeconds: 5
              timeoutSeconds: 5
              failureThreshold: 3
            livenessProbe:
              httpGet: { path: /health, port: http }
              periodSeconds: 10
              timeoutSeconds: 5
              failureThreshold: 6
            lifecycle:
              preStop: # keeps serving until the Service has dropped the pod
                exec:
                  command: [sleep, "5"]
    workerTemplate: # a worker has no HTTP server to probe, and exits if the group fails
      metadata:
        labels: { app: outrider-parallel, role: worker }
      spec:
        <<: *pod
        containers:
          - <<: *container
            lifecycle:
              preStop: # keeps computing while the leader drains
                exec:
                  command: [sleep, "125"]
