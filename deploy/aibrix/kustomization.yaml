# kubectl apply -k deploy/aibrix. See docs/guides/aibrix.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - cache.yaml
  - deployment.yaml
  - service.yaml
  - podautoscaler.yaml
images:
  - name: outrider
    newName: outrider # where you pushed it
