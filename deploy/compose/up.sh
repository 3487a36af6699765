#!/bin/sh
# One replica for each GPU of this host, behind HAProxy. It writes compose.override.yaml, so that plain
# `docker compose` commands in this folder then cover them all. Run again, it replaces one replica at a time.
set -euf

usage() {
    cat <<END
usage: up.sh [OPTION]...
  --gpus 0,2             these GPUs, by index or UUID (all that nvidia-smi lists)
  --cpu COUNT            that many CPU replicas instead
  --key-file FILE        require this API key (none)
  --tenants-file FILE    each team's keys and quotas; after a change to it alone, no replica restarts (none)
  --admin-key-file FILE  a key that may list and delete any tenant's caches (none)
  --tls-file FILE        serve HTTPS, with this PEM file of the certificate chain and its key (plain HTTP)
  --listen ADDRESS       publish the API on this IPv4 address; beyond loopback it needs a key (127.0.0.1)
  --drain-seconds N      a stopping replica waits this long for its caches to end (300 if its disk fails; else 0)
  --write-only           write the files, and start nothing
END
}

fail() {
    echo "attnd: $*" >&2
    exit 2
}

require() { # OPTION VALUE PATTERN WANTED
    printf '%s\n' "$2" | grep -Eqx "$3" || fail "$1 is '$2', but must be $4"
}

require_file() { # OPTION FILE
    if ! { [ -f "$2" ] && [ -r "$2" ] && [ -s "$2" ]; }; then
        fail "$1 is '$2', but must be a readable file that is not empty"
    fi
}

gpus='' cpus='' key='' tenants='' admin='' tls='' listen=127.0.0.1 drain=300 drain_for=unsaved start=true
while [ $# -gt 0 ]; do
    case $1 in
        -h | --help) usage && exit ;;
        --write-only) start=false && shift && continue ;;
        --gpus) require "$1" "${2:-}" '[A-Za-z0-9-]+(,[A-Za-z0-9-]+)*' "a list such as 0,2" && gpus=$2 ;;
        --cpu) require "$1" "${2:-}" '[1-9][0-9]?' "a number from 1 to 99" && cpus=$2 ;;
        --key-file) require_file "$1" "${2:-}" && key=$2 ;;
        --tenants-file) require_file "$1" "${2:-}" && tenants=$2 ;;
        --admin-key-file) require_file "$1" "${2:-}" && admin=$2 ;;
        --tls-file) require_file "$1" "${2:-}" && tls=$2 ;;
        --listen) require "$1" "${2:-}" '[0-9]{1,3}(\.[0-9]{1,3}){3}' "an address such as 0.0.0.0" && listen=$2 ;;
        --drain-seconds) require "$1" "${2:-}" '0|[1-9][0-9]{0,3}' "a number up to 9999" && drain=$2 drain_for=all ;;
        *) usage >&2 && fail "there is no option '$1'" ;;
    esac
    shift 2
done

[ -z "$gpus" ] || [ -z "$cpus" ] || fail "give --gpus or --cpu, not both"
[ -z "$tls" ] || { grep -q 'BEGIN CERTIFICATE' "$tls" && grep -q 'PRIVATE KEY' "$tls"; } ||
    fail "--tls-file must hold both the certificate chain and its private key: join them with cat"
if [ "${listen%%.*}" != 127 ]; then
    [ -n "$key$tenants" ] || fail "--listen $listen would let anyone use the service: add --key-file or --tenants-file"
    [ -n "$tls" ] || echo "attnd: with no --tls-file, the key and the tensors cross the network in the clear" >&2
fi

if [ -n "$cpus" ]; then
    target=cpu devices=$(seq "$cpus")
else
    target=cuda devices=$(echo "$gpus" | tr , '\n')
    [ -n "$gpus" ] || devices=$(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null) || devices=
    [ -n "$devices" ] || fail "nvidia-smi lists no GPU: install NVIDIA's driver, or try --cpu 2"
    [ -z "$(echo "$devices" | sort | uniq -d)" ] || fail "--gpus is '$gpus', but must name each GPU once"
fi
count=$(($(echo "$devices" | wc -l)))
replicas=$(seq -f 'attnd-%g' 0 $((count - 1)))

# A container's user must be able to read what is mounted. The folder's own mode keeps this host's users out.
here=$(dirname "$0")
umask 022
mkdir -p "$here/generated/targets"
chmod 700 "$here/generated"
keep() { # FILE NAME
    if [ -z "$1" ]; then
        rm -f "$here/generated/$2"
    elif ! cmp -s "$1" "$here/generated/$2"; then
        cat "$1" >"$here/generated/$2" # in place: a container would not see a file that replaced it
    fi
}
keep "$key" api-key
keep "$tenants" tenants.toml
keep "$admin" admin-key
keep "$tls" tls.pem
cd "$here"

# Compose replaces a container when its settings change, but not when a mounted file does.
digest() {
    cat "$@" | sha256sum | cut -c 1-16
}

# The proxy loses no slot, so that it is not replaced, and still reaches the replicas that retire.
slots=$(sed -n 's/^ *PROXY_SLOTS: "\([0-9]*\)"$/\1/p' compose.override.yaml 2>/dev/null) || slots=
[ "${slots:-0}" -gt "$count" ] || slots=$count

write_replica() { # NAME DEVICE
    cat <<END
  $1: !override
    extends: {file: parts.yaml, service: replica}
    image: attnd:$target
    stop_grace_period: $((drain + 120))s
    volumes: ["$1-state:/var/lib/attnd"]
    environment:
      ATTND_REPLICA: $1
      ATTND_DRAIN_NOTICE_SECONDS: "5"
      ATTND_DRAIN_CACHE_SECONDS: "$drain"
      ATTND_DRAIN_FOR: $drain_for
END
    [ -z "$key" ] || echo "      ATTND_API_KEY_FILE: /run/secrets/api-key"
    [ -z "$admin" ] || echo "      ATTND_ADMIN_KEY_FILE: /run/secrets/admin-key"
    [ -z "$tenants" ] || echo "      ATTND_TENANTS: /run/secrets/tenants"
    [ -z "$key$admin$tenants" ] || echo "    secrets: [${key:+api-key,}${admin:+admin-key,}${tenants:+tenants}]"
    # These two are read at start only. The tenants file is left out, since a signal reads it again.
    [ -z "$key$admin" ] ||
        echo "    labels: {attnd.files: \"$(digest ${key:+generated/api-key} ${admin:+generated/admin-key})\"}"
    [ "$1" != attnd-0 ] || echo "    build: {context: ../.., target: $target}"
    [ $target = cpu ] || cat <<END
    deploy: {resources: {reservations: {devices: [{driver: nvidia, device_ids: ["$2"], capabilities: [gpu]}]}}}
END
}

{
    echo "# Written by up.sh, and again on each run."
    echo "services:"
    number=0
    for device in $devices; do
        write_replica "attnd-$number" "$device"
        number=$((number + 1))
    done
    cat <<END
  prometheus:
    volumes: ["./generated/targets:/etc/prometheus/targets:ro"]
  proxy:
    extends: {file: parts.yaml, service: proxy}
    ports: ["$listen:\${API_PORT:-8000}:8000"]
    labels: {attnd.files: "$(digest ../haproxy/haproxy.cfg ../haproxy/start.sh ${tls:+generated/tls.pem})"}
    environment:
      PROXY_SLOTS: "$slots"
END
    [ -z "$tls" ] || printf '      PROXY_TLS_FILE: /run/secrets/tls\n    secrets: [tls]\n'
    [ -z "$key$admin$tenants$tls" ] || echo "secrets:"
    [ -z "$key" ] || echo "  api-key: {file: generated/api-key}"
    [ -z "$admin" ] || echo "  admin-key: {file: generated/admin-key}"
    [ -z "$tenants" ] || echo "  tenants: {file: generated/tenants.toml}"
    [ -z "$tls" ] || echo "  tls: {file: generated/tls.pem}"
    echo "volumes:"
    for replica in $replicas; do
        echo "  $replica-state:"
    done
} >compose.override.yaml

for replica in $replicas; do
    echo "- {targets: [\"$replica:8000\"], labels: {instance: $replica}}"
done >generated/targets/replicas.yaml
echo '- {targets: ["proxy:8404"], labels: {instance: proxy}}' >generated/targets/proxy.yaml
$start || exit 0

docker compose build
# The first replica compiles any kernels that the image lacks into the volume, where the others find them.
for replica in $replicas; do
    docker compose up --wait "$replica"
    # Process 1 is tini, which passes it on. A replica that has just started only reads the same file again.
    [ -z "$tenants" ] || docker compose exec -T "$replica" sh -c 'kill -HUP 1'
    [ "$replica" != attnd-0 ] || docker compose up --detach proxy prometheus grafana
    sleep 3 # for the proxy to take it in, before the next one leaves
done
docker compose up --wait --remove-orphans
[ -z "$tenants" ] || echo "attnd: a replica that refuses the tenants file keeps its old tenants, and logs the cause"
echo "attnd: $count replicas serve http${tls:+s}://$(docker compose port proxy 8000)"
