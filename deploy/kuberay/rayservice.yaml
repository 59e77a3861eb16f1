# Two replicas behind the Service outrider-serve-svc, port 8000. See docs/guides/ray.md.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  serveConfigV2: |
    applications:
      - name: outrider
        import_path: outrider.cluster.application:build
        route_prefix: /
        args:
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct
          draft: auto
          max_model_len: 8192
          replicas: 2
          threads: 4
  rayClusterConfig:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # no replica runs here
        disable-usage-stats: "true"
      template:
        spec:
          enableServiceLinks: false
          securityContext: &security
            runAsNonRoot: true
            runAsUser: 10001
            fsGroup: 10001
          containers:
            - name: ray-head
              image: &image outrider:0.1.0-ray
              env: &env
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: outrider, key: HF_TOKEN, optional: true}
                - name: OUTRIDER_API_KEY
                  valueFrom:
                    secretKeyRef: {name: outrider, key: OUTRIDER_API_KEY, optional: true}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                requests: {cpu: 2, memory: 4Gi}
                limits: {cpu: 2, memory: 4Gi}
              readinessProbe:
                httpGet: &raylet {path: /api/local_raylet_healthz, port: 52365}
                timeoutSeconds: 5
              livenessProbe: &liveness
                httpGet: *raylet
                initialDelaySeconds: 30
                timeoutSeconds: 5
                failureThreshold: 12
    workerGroupSpecs:
      - groupName: replicas
        # One replica to a pod: keep these at `replicas` above, and the CPUs at `threads`.
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            securityContext: *security
            containers:
              - name: ray-worker
                image: *image
                env: *env
                ports:
                  - {name: serve, containerPort: 8000}
                resources:
                  requests: {cpu: 4, memory: 8Gi}
                  limits: {cpu: 4, memory: 8Gi}
                readinessProbe:
                  httpGet: {path: /-/healthz, port: 8000}
                  timeoutSeconds: 5
                livenessProbe: *liveness
                volumeMounts:
                  - {name: cache, mountPath: /cache}
            volumes:
              - {name: cache, emptyDir: {}}
