#!/bin/sh
# Rewrites requirements.lock from pyproject.toml. It keeps each version that still fits, unless told otherwise:
#
#   make lock
#   make lock ARGS="--upgrade-package fastapi"
#   make lock ARGS=--upgrade
#
# The lock is a constraints file: an install takes from it the versions of just those packages that it needs.
# It is resolved with the CUDA build of torch, whose dependencies include the CPU build's. torch itself is
# left out, since install.sh and the Dockerfile name one release for each build.
set -eu
cd "$(dirname "$0")/.."

sed -n 's/^ *cuda) torch=\([^ ]*\).*/\1/p' scripts/install.sh |
    uv pip compile --quiet pyproject.toml --extra dev --extra bench --extra hf --constraint - \
        --universal --python-version 3.11 --no-emit-package torch --no-annotate \
        --custom-compile-command "make lock" --output-file requirements.lock "$@"
