apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: attnd # the proxy looks for attnd-0, attnd-1 and so on
spec:
  # There is no `replicas`, or each apply would undo the autoscaler or `kubectl scale`.
  serviceName: attnd-replicas
  podManagementPolicy: Parallel
  # The volumes hold the caches, so they outlive the StatefulSet.
  persistentVolumeClaimRetentionPolicy: {whenScaled: Retain, whenDeleted: Retain}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 420 # ATTND_DRAIN_CACHE_SECONDS, and 120 for the last requests and the save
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
            - {name: ATTND_HOST_CACHE_BYTES, value: "17179869184"} # 16 GiB, of the memory below
            - {name: ATTND_STATE_DIR, value: /var/lib/attnd/state}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "10", memory: 36Gi}
            limits: {memory: 36Gi, nvidia.com/gpu: 1}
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
            # DNS may give a replaced pod's old address for 30 s, and the next pod must not leave before the proxy
            # has the new one. So a pod counts as ready only after 46 s. The proxy has its own checks, and uses it
            # sooner. minReadySeconds would not do: evictions ignore it, and so does a Parallel rollout on 1.33.
            successThreshold: 24
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: kernels, mountPath: /var/cache/attnd}
            - {name: state, mountPath: /var/lib/attnd}
            - {name: api-key, mountPath: /run/secrets/attnd, readOnly: true}
      volumes:
        - name: api-key
          secret:
            secretName: attnd-api-key
            items: [{key: key, path: key}]
  volumeClaimTemplates: # which `kubectl apply` cannot change: ../replace-statefulset.sh can
    - metadata:
        name: kernels
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: attnd-replicas
  labels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
spec:
  clusterIP: None
  # A retiring pod is not ready, but keeps its name in DNS, so the proxy still reaches its caches.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: attnd
spec:
  maxUnavailable: 1 # a retiring pod counts, so the next eviction waits until it is replaced
  selector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: replica}
