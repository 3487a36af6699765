#!/bin/sh
# Runs HAProxy in front of attnd's replicas. Arguments go to HAProxy: -c only checks the configuration.
#
#   PROXY_SLOTS=4 start.sh                                     attnd-0 to attnd-3, whenever DNS has them
#   PROXY_SERVERS="a=10.0.0.1:8000 b=gpu7.lan:8000" start.sh   each under its --replica name
set -euf

fail() {
    echo "attnd: $*" >&2
    exit 2
}

matches() {
    printf '%s\n' "$1" | grep -Eqx "$2"
}

slots=${PROXY_SLOTS:-0} servers=${PROXY_SERVERS:-} suffix=${PROXY_SUFFIX:-:8000}
matches "$slots" '0|[1-9][0-9]{0,3}' || fail "PROXY_SLOTS is '$slots', but must be a number up to 9999"
matches "$suffix" '[A-Za-z0-9.-]*:[0-9]+' ||
    fail "PROXY_SUFFIX is '$suffix', but must be a domain and a port, such as .example.org:8000 or :8000"
for server in $servers; do
    matches "$server" '[A-Za-z0-9_-]+=[][A-Za-z0-9.:_-]+:[0-9]+' ||
        fail "PROXY_SERVERS holds '$server', but must list NAME=HOST:PORT, with spaces between"
done
[ "$slots" -gt 0 ] || [ -n "$servers" ] || fail "there is no replica: set PROXY_SLOTS or PROXY_SERVERS"

config=$(mktemp)
{
    cat "$(dirname "$0")/haproxy.cfg"
    for number in $(seq 0 $((slots - 1))); do
        echo "    server attnd-$number attnd-$number$suffix"
    done
    for server in $servers; do
        echo "    server ${server%%=*} ${server#*=}"
    done

    # Answers GET /v1/replicas, and passes nothing on. A replica that retires or hangs fails its checks, but
    # must be listed. So each slot has a twin here with no check, which is up exactly while DNS has its name.
    echo "backend directory"
    echo "    default-server resolvers dns resolve-prefer ipv4 init-addr none"
    append='http-request set-var-fmt(req.names) %[var(req.names)],'
    for number in $(seq 0 $((slots - 1))); do
        echo "    server attnd-$number attnd-$number$suffix"
        echo "    $append'\"attnd-$number\"' if { srv_is_up(directory/attnd-$number) }"
    done
    for server in $servers; do
        echo "    $append'\"${server%%=*}\"'"
    done
    # bytes(1) drops the first comma.
    echo "    http-request return content-type application/json lf-string '{\"replicas\":[%[var(req.names),bytes(1)]]}'"
} >"$config"

PATH=$PATH:/usr/sbin
exec haproxy -W -db -f "$config" "$@"
