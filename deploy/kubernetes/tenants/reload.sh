#!/bin/sh
# Gives the running replicas a changed tenants file, with no restart: reload.sh FILE [NAMESPACE]
set -euf

if ! { [ $# -le 2 ] && [ -f "${1:-}" ] && [ -r "$1" ] && [ -s "$1" ]; }; then
    echo "usage: reload.sh FILE [NAMESPACE], where FILE is a readable tenants file that is not empty" >&2
    exit 2
fi
file=$1 namespace=${2:-attnd}

kubectl -n "$namespace" create secret generic attnd-tenants --from-file=tenants.toml="$file" \
    --dry-run=client -o yaml | kubectl -n "$namespace" replace -f -

# Runs in a pod. Its node brings it a changed Secret within a minute or two, and a signal before that would
# read the old file again. Process 1 is tini, which passes the signal on.
in_pod='
    [ -n "${ATTND_TENANTS:-}" ] || { echo "it was started with no tenants file" >&2; exit 1; }
    for _ in $(seq 100); do
        [ "$(sha256sum <"$ATTND_TENANTS")" != "$1" ] || { kill -HUP 1; exit; }
        sleep 3
    done
    echo "the new file has not reached it in five minutes" >&2
    exit 1'

digest=$(sha256sum <"$file") missed=
pods=$(kubectl -n "$namespace" get pods -o name --field-selector status.phase=Running \
    -l app.kubernetes.io/name=attnd,app.kubernetes.io/component=replica)
for pod in $pods; do
    if kubectl -n "$namespace" exec "$pod" -c attnd -- sh -c "$in_pod" sh "$digest"; then
        echo "$pod signalled"
    else
        missed="$missed $pod"
    fi
done
if [ -n "$missed" ]; then
    echo "attnd: these were not signalled, and may keep the old tenants:$missed" >&2
    exit 1
fi
echo "attnd: a replica that refuses the file keeps its old tenants, and logs the cause"
