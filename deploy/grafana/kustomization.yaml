# The dashboard for Kubernetes, with the label that Grafana's sidecar looks for.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: attnd-dashboard
    files: [dashboards/attnd.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
