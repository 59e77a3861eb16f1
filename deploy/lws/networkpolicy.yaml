# The ranks do not authenticate each other, so other pods may reach only the HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outrider-parallel
spec:
  podSelector:
    matchLabels: { app: outrider-parallel }
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: { app: outrider-parallel }
    - ports:
        - { port: 8000 }
