# A busy proxy keeps the replicas' queues short, so it must grow by a measure of its own.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: attnd-proxy
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: attnd-proxy}
  minReplicas: 2
  maxReplicas: 128
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
