#!/bin/sh
# Readies a Debian or Ubuntu base: system.sh [PACKAGE...]
set -eu
export DEBIAN_FRONTEND=noninteractive

apt-get update
apt-get install --yes --no-install-recommends ca-certificates python3 python3-venv tini "$@"
rm -rf /var/lib/apt/lists/*

groupadd --gid 10001 attnd
useradd --uid 10001 --gid attnd --no-log-init --home-dir /var/cache/attnd --shell /usr/sbin/nologin attnd
install -d -o attnd -g attnd /var/cache/attnd /var/lib/attnd # a new volume takes its mount point's owner
