apiVersion: v1
kind: Namespace
metadata:
  name: attnd
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: attnd
  namespace: attnd
spec:
  # There is no `replicas`, or each apply would undo the autoscaler or `kubectl scale`.
  serviceName: attnd-replicas
  podManagementPolicy: Parallel
  # DNS may give a replaced pod's old address for 30 s. The next pod must not leave before the proxy has the new.
  minReadySeconds: 45
  persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Delete}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 420 # ATTND_DRAIN_CACHE_SECONDS, and 120 for the last requests
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: attnd
          image: attnd
          env:
            - name: ATTND_REPLICA
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - {name: ATTND_API_KEY_FILE, value: /run/secrets/attnd/key}
            - {name: ATTND_DRAIN_NOTICE_SECONDS, value: "5"}
            - {name: ATTND_DRAIN_CACHE_SECONDS, value: "300"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "10", memory: 20Gi}
            limits: {memory: 20Gi, nvidia.com/gpu: 1}
          # Liveness leaves the engine out: attnd restarts that itself, and a first start compiles for minutes.
          startupProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health/ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 2
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/attnd}
            - {name: api-key, mountPath: /run/secrets/attnd, readOnly: true}
      volumes:
        - name: api-key
          secret:
            secretName: attnd-api-key
            items: [{key: key, path: key}]
  volumeClaimTemplates:
    - metadata:
        name: kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
