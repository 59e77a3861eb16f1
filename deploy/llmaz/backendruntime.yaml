# Registers Outrider with llmaz, once for the cluster. See docs/guides/llmaz.md.
apiVersion: inference.llmaz.io/v1alpha1
kind: BackendRuntime
metadata:
  name: outrider
  labels:
    app.kubernetes.io/name: outrider
spec:
  image: outrider
  version: 0.1.0
  command: [python, -m, outrider.cli.container]
  # llmaz picks speculative-decoding when a Playground claims a draft, and default otherwise.
  # It fixes the port at 8080 and the grace period at 130 s.
  recommendedConfigs:
    - name: default # no draft model, but n-gram lookup still drafts
      args:
        - --model
        - "{{ .ModelPath }}"
        - --served-model-name
        - "{{ .ModelName }}"
        - --port
        - "8080"
        - --shutdown-timeout
        - "120"
      resources:
        requests: { cpu: 2, memory: 4Gi }
        limits: { cpu: 2, memory: 4Gi }
    - name: speculative-decoding
      args:
        - --model
        - "{{ .ModelPath }}"
        - --draft
        - "{{ .DraftModelPath }}"
        - --served-model-name
        - "{{ .ModelName }}"
        - --port
        - "8080"
        - --shutdown-timeout
        - "120"
      resources:
        requests: { cpu: 2, memory: 4Gi }
        limits: { cpu: 2, memory: 4Gi }
  lifecycle:
    preStop: # keeps serving until the Service has dropped the pod; SIGTERM then drains it
      exec:
        command: [sleep, "5"]
  startupProbe: # every new pod compiles its kernels and repacks the weights
    httpGet: { path: /health, port: 8080 }
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 180
  readinessProbe:
    httpGet: { path: /health, port: 8080 }
    periodSeconds: 5
    timeoutSeconds: 5
    failureThreshold: 3
  livenessProbe:
    httpGet: { path: /health, port: 8080 }
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
