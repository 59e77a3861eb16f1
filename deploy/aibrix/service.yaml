apiVersion: v1
kind: Service
metadata:
  name: opt-6-7b
  labels:
    model.aibrix.ai/name: opt-6-7b
    prometheus-discovery: "true"
  annotations:
    prometheus.io/scrape: "true"
    prometheus.io/port: "8000"
    prometheus.io/path: /metrics
spec:
  selector:
    model.aibrix.ai/name: opt-6-7b
  ports:
    - { name: http, port: 8000, targetPort: http }
