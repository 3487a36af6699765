apiVersion: apps/v1
kind: Deployment
metadata:
  name: attnd-proxy
spec:
  replicas: 2
  minReadySeconds: 5
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: &labels {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
  template:
    metadata:
      labels: *labels
    spec:
      terminationGracePeriodSeconds: 130 # the pause, and the last requests or 75 s of an idle connection
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: *labels
      containers:
        - name: proxy
          image: haproxy:3.2.21
          command: [sh, /etc/attnd-proxy/start.sh]
          env:
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - {name: PROXY_SLOTS, value: "64"} # a pod past these gets no requests
            - {name: PROXY_SUFFIX, value: ".attnd-replicas.$(NAMESPACE).svc.cluster.local:8000"}
            - {name: PROXY_LISTEN, value: ":8000"}
            - {name: PROXY_ADMIN, value: ":8404"}
            - {name: PROXY_THREADS, value: "4"}
          ports:
            - {name: api, containerPort: 8000}
            - {name: admin, containerPort: 8404}
          resources:
            requests: {cpu: "4", memory: 3Gi}
            limits: {memory: 3Gi}
          livenessProbe:
            httpGet: {path: /health, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /health, port: admin}
            initialDelaySeconds: 5 # to resolve and check the replicas
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            # The Service stops sending meanwhile. Then the image's SIGUSR1 lets the last requests finish.
            preStop:
              exec: {command: [sleep, "10"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /etc/attnd-proxy, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: config
          configMap: {name: attnd-proxy}
        - name: tmp
          emptyDir: {}
---
# What callers use.
apiVersion: v1
kind: Service
metadata:
  name: attnd
spec:
  selector: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: attnd-proxy
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: attnd, app.kubernetes.io/component: proxy}
