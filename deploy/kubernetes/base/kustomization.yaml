apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: attnd
resources:
  - namespace.yaml
  - replicas.yaml
  - proxy.yaml
  - ../../haproxy
