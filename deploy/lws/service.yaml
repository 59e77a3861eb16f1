apiVersion: v1
kind: Service
metadata:
  name: outrider-parallel-http # the controller takes the set's own name for its pods' addresses
spec:
  selector: { app: outrider-parallel, role: leader }
  ports:
    - { name: http, port: 8000, targetPort: http }
