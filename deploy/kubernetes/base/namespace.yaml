apiVersion: v1
kind: Namespace
metadata:
  name: attnd
  labels:
    pod-security.kubernetes.io/enforce: restricted
