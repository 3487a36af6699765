# HTTPS at the proxy, from the kubernetes.io/tls Secret attnd-tls.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: attnd-proxy
      spec:
        template:
          spec:
            containers:
              - name: proxy
                env:
                  - {name: PROXY_TLS_FILE, value: /run/secrets/tls/tls.pem}
                volumeMounts:
                  - {name: tls, mountPath: /run/secrets/tls, readOnly: true}
            volumes:
              - name: tls
                secret:
                  secretName: attnd-tls
                  items: # HAProxy looks for the key beside the certificate, under this name
                    - {key: tls.crt, path: tls.pem}
                    - {key: tls.key, path: tls.pem.key}
    target: {kind: Deployment, name: attnd-proxy}
