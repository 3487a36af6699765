apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: attnd
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: StatefulSet, name: attnd}
  minReplicaCount: 2 # so that one serves while another retires
  maxReplicaCount: 64 # at most the proxy's PROXY_SLOTS
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        query: sum(avg_over_time(attnd_queue_requests{namespace="attnd"}[1m]))
        threshold: "32" # requests in flight for each replica
        ignoreNullValues: "false" # or a broken scrape would read as no load, and scale down
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          # The queue stays long while new pods start, so give them time before asking for more.
          stabilizationWindowSeconds: 30
          policies:
            - {type: Percent, value: 100, periodSeconds: 180}
        scaleDown:
          # A tenth, or one pod, and no more until those have had their whole grace period.
          stabilizationWindowSeconds: 600
          policies:
            - {type: Percent, value: 10, periodSeconds: 420}
