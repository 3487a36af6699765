# A replica takes connections only from the proxies and from Prometheus. A node's probes are always let in.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: attnd
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: http}]
      from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # where Prometheus runs
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: attnd-proxy
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: api}] # from anywhere: add a `from` to name your clients
    - ports: [{port: admin}]
      from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring} # where Prometheus runs
