#!/bin/sh
# Installs attnd into .venv, editable, with the versions in requirements.lock: install.sh PYTHON cpu|cuda [EXTRA]
set -eu
cd "$(dirname "$0")/.."
python=$1 build=$2 extra=${3:-}

fail() {
    echo "attnd: $*" >&2
    exit 1
}

case $build in
    cpu) torch=torch==2.13.0+cpu ;;
    cuda) torch=torch==2.11.0 ;; # the release that the benchmarks ran on; it pins Triton
    *) fail "TORCH is '$build', but must be cpu or cuda" ;;
esac

# Before gigabytes are downloaded. That torch is built for CUDA 13; service/attnd/device.py has the same check.
oldest_driver=580
driver=$(nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | grep -m 1 -o '^[0-9][0-9.]*') || true
if [ "$build" = cuda ] && [ -n "$driver" ] && [ "${driver%%.*}" -lt $oldest_driver ]; then
    problem="NVIDIA's driver is $driver, and $torch is built for CUDA 13, which needs $oldest_driver or later"
    [ -n "${NAMED_TORCH:-}" ] || fail "$problem. Upgrade the driver; or run 'pip install .' beside a build of" \
        "torch for an older CUDA; or use the CPU, with TORCH=cpu. TORCH=cuda installs all the same."
    echo "attnd: $problem. Installing all the same, since TORCH=cuda" >&2
fi

if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    advice="name one, as in 'make serve PYTHON=python3.12'"
    version=$("$python" --version 2>&1) || fail "'$python' does not run, and Python 3.11 or later is needed: $advice"
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
        fail "'$python' is $version, but 3.11 or later is needed: $advice"
    "$python" -m venv .venv
fi

pip() {
    .venv/bin/python -m pip --disable-pip-version-check "$@"
}

echo "attnd: installing into .venv, with the $build build of torch ($torch)"
# The usual torch for Linux brings gigabytes of CUDA. Only "+cpu" rules that out, and most indexes lack it.
if [ "$build" = cpu ] && ! pip install --quiet --no-deps "$torch" 2>.venv/torch.log; then
    echo "attnd: pip did not get $torch (see .venv/torch.log), so it comes from PyTorch's CPU index"
    pip install --quiet --constraint requirements.lock uv
    .venv/bin/uv pip install --python .venv/bin/python --torch-backend=cpu --no-deps "$torch" ||
        fail "found no $torch: give pip a source that has it, or take the CUDA build (several GB) with TORCH=cuda"
fi
# Naming torch again keeps the resolver from swapping it for another build.
set -- --quiet --constraint requirements.lock --editable ".${extra:+[$extra]}" "$torch"
if [ "${INSTALLER:-pip}" = uv ]; then # much quicker, but it does not read pip's settings
    pip install --quiet --constraint requirements.lock uv
    .venv/bin/uv pip install --python .venv/bin/python "$@" && exit
    echo "attnd: uv failed, so pip tries"
fi
pip install "$@"
