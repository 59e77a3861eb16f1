# Names may have no dots. llmaz puts both files in one folder, so their names must differ.
apiVersion: llmaz.io/v1alpha1
kind: OpenModel
metadata:
  name: smollm2-1-7b
spec:
  familyName: smollm2
  source:
    modelHub:
      modelID: bartowski/SmolLM2-1.7B-Instruct-GGUF
      filename: SmolLM2-1.7B-Instruct-Q8_0.gguf
---
apiVersion: llmaz.io/v1alpha1
kind: OpenModel
metadata:
  name: smollm2-135m
spec:
  familyName: smollm2
  source:
    modelHub:
      modelID: bartowski/SmolLM2-135M-Instruct-GGUF
      filename: SmolLM2-135M-Instruct-Q8_0.gguf
