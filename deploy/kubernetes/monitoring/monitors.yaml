# `job` and `instance` are made what the rules expect.
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: attnd
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
  endpoints:
    - port: http
      interval: 10s
      relabelings:
        - {targetLabel: job, replacement: attnd}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
---
# By pod, so that the admin port stands in no Service that might be exposed.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: attnd-proxy
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
  podMetricsEndpoints:
    - port: admin
      interval: 10s
      params:
        scope: [global, frontend, backend] # not a set of series for every slot
      relabelings:
        - {targetLabel: job, replacement: attnd-proxy}
        - {targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_name]}
