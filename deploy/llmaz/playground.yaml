# There is no configName: the draft role is what turns the draft model on.
apiVersion: inference.llmaz.io/v1alpha1
kind: Playground
metadata:
  name: smollm2
spec:
  replicas: 1
  modelClaims:
    models:
      - name: smollm2-1-7b
        role: main
      - name: smollm2-135m
        role: draft
  backendRuntimeConfig:
    backendName: outrider
