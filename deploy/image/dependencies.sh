#!/bin/sh
# Puts that torch, and all else that ./pyproject.toml needs, in /opt/attnd: dependencies.sh torch==VERSION
# The versions are those in ./requirements.lock.
set -eu
torch=$1
export PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

python3 -m venv /opt/attnd
# Most indexes lack the "+cpu" builds, and uv knows where PyTorch keeps them.
if [ "${torch%+cpu}" != "$torch" ] && ! /opt/attnd/bin/pip install --no-deps "$torch"; then
    echo "attnd: pip did not get $torch, so it comes from PyTorch's CPU index"
    /opt/attnd/bin/pip install --target /tmp/uv --constraint requirements.lock uv
    /tmp/uv/bin/uv pip install --python /opt/attnd/bin/python --torch-backend=cpu --no-deps --no-cache \
        --compile-bytecode "$torch"
fi

python3 -c 'import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)["project"]["dependencies"], sep="\n")' \
    <pyproject.toml >/tmp/requirements.txt
/opt/attnd/bin/pip install --constraint requirements.lock --requirement /tmp/requirements.txt "$torch"
