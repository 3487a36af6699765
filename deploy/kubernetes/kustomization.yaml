# kubectl apply -k deploy/kubernetes, once `images` names your copy. docs/deploying.md has the steps.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

namespace: attnd

images:
  - {name: attnd, newName: registry.example.com/attnd, newTag: 0.1.0-cuda}

resources:
  - base

components:
  - network-policy # expects Prometheus in the namespace monitoring
  - monitoring # needs the Prometheus Operator
  - autoscaling # needs KEDA, and monitoring
  # - tls # needs the Secret attnd-tls
  # - tenants # needs the Secrets attnd-tenants and attnd-admin-key

labels:
  # kube-prometheus-stack reads only the monitors and rules that carry the name of its Helm release.
  - pairs: {release: kube-prometheus-stack}

replacements:
  # The autoscaler's query follows the namespace.
  - source: {kind: StatefulSet, name: attnd, fieldPath: metadata.namespace}
    targets:
      - select: {kind: ScaledObject}
        fieldPaths: [spec.triggers.0.metadata.query]
        options: {delimiter: '"', index: 1}
