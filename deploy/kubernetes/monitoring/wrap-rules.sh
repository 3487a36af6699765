#!/bin/sh
# Prints Prometheus's rules as the operator's resource, since kustomize cannot nest one file in another.
set -eu
cat <<END
# Made from deploy/prometheus/rules.yaml. Change that, then here: ./wrap-rules.sh >rules.yaml
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: attnd
spec:
END
sed '/^ *#/d; /^$/d; s/^/  /' "$(dirname "$0")/../../prometheus/rules.yaml"
