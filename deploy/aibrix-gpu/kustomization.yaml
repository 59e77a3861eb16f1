# ../aibrix with one GPU for each pod: kubectl apply -k deploy/aibrix-gpu. See docs/guides/aibrix.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../aibrix
images:
  - name: outrider
    newName: outrider # where you pushed it
patches:
  - target: { kind: Deployment }
    path: deployment.yaml
  - target: { kind: PodAutoscaler }
    path: podautoscaler.yaml
