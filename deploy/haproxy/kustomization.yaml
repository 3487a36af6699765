# These files for Kubernetes. The name gains their hash, so a change to them replaces the proxy's pods.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
configMapGenerator:
  - name: attnd-proxy
    files: [haproxy.cfg, start.sh]
