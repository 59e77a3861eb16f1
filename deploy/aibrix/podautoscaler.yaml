apiVersion: autoscaling.aibrix.ai/v1alpha1
kind: PodAutoscaler
metadata:
  name: opt-6-7b
spec:
  scaleTargetRef: { apiVersion: apps/v1, kind: Deployment, name: opt-6-7b }
  scalingStrategy: APA
  minReplicas: 1
  maxReplicas: 4
  metricsSources:
    # On a CPU, requests slow each other down long before they queue or the KV cache fills.
    - metricSourceType: pod
      protocolType: http
      port: "8000"
      path: /metrics
      targetMetric: num_requests_running # AIBrix's name, without "vllm:"
      targetValue: "4"
