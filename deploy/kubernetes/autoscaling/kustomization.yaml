apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - scaledobject.yaml
  - proxy.yaml
patches:
  # Or each apply would undo the autoscaler.
  - target: {kind: Deployment, name: attnd-proxy}
    patch: |
      - {op: remove, path: /spec/replicas}
