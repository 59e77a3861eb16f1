# AIBrix needs one name throughout: the label, the Service, --served-model-name and each request.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: opt-6-7b
  labels:
    model.aibrix.ai/name: opt-6-7b
    model.aibrix.ai/port: "8000"
spec:
  # The PodAutoscaler sets the replicas.
  strategy:
    type: RollingUpdate
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  progressDeadlineSeconds: 2100
  selector:
    matchLabels:
      model.aibrix.ai/name: opt-6-7b
  template:
    metadata:
      labels:
        model.aibrix.ai/name: opt-6-7b
        model.aibrix.ai/port: "8000"
        model.aibrix.ai/metric-port: "8000" # does not follow the port above
        model.aibrix.ai/engine: vllm # the metric names to read
    spec:
      containers:
        - name: outrider
          image: outrider:0.1.0
          args:
            - --model
            - facebook/opt-6.7b
            - --served-model-name
            - opt-6-7b
            - --speculative-config
            - '{"model": "facebook/opt-125m", "num_speculative_tokens": 5}'
            - --port
            - "8000"
            - --shutdown-timeout
            - "120"
          env:
            - name: HF_TOKEN
              valueFrom:
                secretKeyRef: { name: hf-token, key: HF_TOKEN, optional: true }
          ports:
            - { name: http, containerPort: 8000 }
          resources: # the thread count and the KV cache are sized from the limits
            requests: { cpu: 4, memory: 12Gi }
            limits: { cpu: 4, memory: 12Gi }
          startupProbe: # 30 minutes, since the first pod downloads the models
            httpGet: { path: /health, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 360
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
            preStop: # keeps serving until the gateway has dropped the pod; SIGTERM then drains it
              exec:
                command: [sleep, "5"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: cache, mountPath: /cache }
            - { name: tmp, mountPath: /tmp }
      terminationGracePeriodSeconds: 130
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      affinity:
        podAffinity: # on the node that has the ReadWriteOnce cache
          requiredDuringSchedulingIgnoredDuringExecution:
            - topologyKey: kubernetes.io/hostname
              labelSelector:
                matchLabels:
                  model.aibrix.ai/name: opt-6-7b
      volumes:
        - name: cache
          persistentVolumeClaim: { claimName: opt-6-7b-cache }
        - name: tmp
          emptyDir: {}
