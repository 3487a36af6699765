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
  # A pod cannot tell a restart from being scaled away, after which nobody could reach its saved caches.
  - target: {kind: StatefulSet, name: attnd}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/env/-, value: {name: ATTND_DRAIN_FOR, value: all}}
