#!/bin/sh
# replace-statefulset.sh [KUSTOMIZATION [NAMESPACE]]
#
# Applies manifests that add a volume to the replicas, which `kubectl apply` refuses. The StatefulSet is
# replaced while its pods go on serving, and they then restart one at a time. It is safe to run again.
set -eu
folder=${1:-$(dirname "$0")} namespace=${2:-attnd}

kube() {
    kubectl --namespace "$namespace" "$@"
}

has_state() { # POD
    [ -n "$(kube get pod "$1" --output 'jsonpath={.spec.volumes[?(@.name=="state")].name}')" ]
}

manifests=$(kubectl kustomize "$folder")
pods=$(kube get pods --selector app.kubernetes.io/name=attnd,app.kubernetes.io/component=replica --output name)
last=$(echo "$pods" | sed 's/.*-//' | sort -n | tail -n 1)
if [ -z "$last" ]; then
    echo "attnd: the namespace $namespace has no replica: delete any StatefulSet there, and apply" >&2
    exit 1
fi

kube delete statefulset attnd --cascade=orphan --ignore-not-found
# With its present size, which the manifests leave out: the default of 1 would stop all other pods.
printf '%s\n' "$manifests" | awk -v count=$((last + 1)) '
    function flush() { if (text ~ /\nkind: StatefulSet\n/) printf "%s", text; text = "" }
    /^---$/ { flush(); next }
    { text = text $0 "\n" ($0 == "spec:" ? "  replicas: " count "\n" : "") }
    END { flush() }' | kube create --filename -
printf '%s\n' "$manifests" | kube apply --filename -

# The controller rolls out no pod that lacks a volume, and gives up on those above it. So the lowest goes first.
for number in $(seq 0 "$last"); do
    has_state "attnd-$number" || kube delete pod "attnd-$number" --ignore-not-found
    until kube get pod "attnd-$number" >/dev/null 2>&1; do
        # The autoscaler may have removed it meanwhile.
        [ "$(kube get statefulset attnd --output 'jsonpath={.spec.replicas}')" -gt "$number" ] || exit 0
        sleep 1
    done
    kube wait "pod/attnd-$number" --for condition=Ready --timeout 30m
done
