#!/bin/sh
# Installs the programs that the tests use beside Python's packages.
# A test whose program is missing is skipped, but with CI=true it fails.
#
#   install-tools.sh           what CI runs
#   install-tools.sh --slow    also Kubernetes's control plane, KServe's client and perf_analyzer, for the slow tests
set -eu
cd "$(dirname "$0")/.."
tools=.venv/tools
PATH=$PATH:/usr/sbin:$PWD/$tools/bin

# Each is program:package.
debian="haproxy:haproxy prometheus:prometheus promtool:prometheus openssl:openssl tini:tini"
debian="$debian chromium:chromium node:nodejs npm:npm curl:curl jq:jq git:git unshare:util-linux"
conda="kustomize:kustomize docker-compose:docker-compose actionlint:actionlint"
case ${1:-} in
    "") ;;
    --slow) conda="$conda kube-apiserver:kubernetes-server kubectl:kubernetes-client etcd:etcd" ;;
    *) echo "attnd: the argument is '$1', but the only one is --slow" >&2 && exit 2 ;;
esac

has() {
    command -v "$1" >/dev/null
}

missing() {
    for pair in $1; do
        has "${pair%:*}" || echo "${pair#*:}"
    done | sort -u | xargs
}

from_debian() (
    # Debian starts a service on installing it, unless this policy forbids that.
    policy=/usr/sbin/policy-rc.d
    if [ ! -e $policy ]; then
        trap 'rm -f $policy' EXIT
        trap 'exit 130' INT TERM
        printf '#!/bin/sh\nexit 101\n' >$policy && chmod +x $policy
    fi
    export DEBIAN_FRONTEND=noninteractive
    apt-get update -qq || true # one source that is down need not stop the others
    apt-get install -qq --yes --no-install-recommends -o DPkg::Lock::Timeout=120 -o Dpkg::Use-Pty=0 \
        -o Dpkg::Options::=--force-unsafe-io "$@" >/dev/null
    for package in "$@"; do
        case $package in
            haproxy | prometheus) ! has systemctl || systemctl disable --quiet "$package" 2>/dev/null ;; # nor at boot
        esac
    done
)

from_conda() {
    mkdir -p $tools/conda-meta && touch $tools/conda-meta/history # makes the folder a conda environment
    micromamba install --quiet --yes --prefix "$PWD/$tools" --override-channels --channel conda-forge "$@"
}

from_npm() {
    mkdir -p $tools/npm
    cp scripts/npm/package.json scripts/npm/package-lock.json $tools/npm
    (cd $tools/npm && npm ci --include=dev --ignore-scripts --no-audit --no-fund --loglevel=error)
}

# KServe's pins conflict with ours, so it has an environment of its own.
install_kserve() {
    python3 -m venv $tools/kserve
    $tools/kserve/bin/pip install --quiet kserve==0.21.0
    mkdir -p $tools/bin
    printf '#!/bin/sh\nexec "%s" "$@"\n' "$PWD/$tools/kserve/bin/python" >$tools/bin/kserve-python
    chmod +x $tools/bin/kserve-python
}

# NVIDIA's build needs glibc 2.38, which Debian 12 lacks, so it runs on conda-forge's. For x86-64.
install_perf_analyzer() {
    home=$PWD/$tools/perf-analyzer
    micromamba create --quiet --yes --prefix "$home" --override-channels --channel conda-forge \
        sysroot_linux-64=2.39 libstdcxx openssl=3 libzlib
    $tools/kserve/bin/pip install --quiet --target "$home/wheel" --no-deps --only-binary :all: \
        --platform manylinux_2_38_x86_64 perf-analyzer==2.60.0
    glibc=$home/x86_64-conda-linux-gnu/sysroot/lib64
    printf '#!/bin/sh\nexec "%s" --library-path "%s" "%s" "$@"\n' "$glibc/ld-linux-x86-64.so.2" \
        "$glibc:$home/lib" "$home/wheel/perf_analyzer/bin/perf_analyzer" >$tools/bin/perf_analyzer
    chmod +x $tools/bin/perf_analyzer
}

# shellcheck disable=SC2086 # the lists are meant to be split
{
    packages=$(missing "$conda") beside=
    if [ -n "$packages" ] && has micromamba; then
        from_conda $packages &
        beside=$!
    elif [ -n "$packages" ]; then
        echo "attnd: left out, for want of micromamba: $packages. Any copy on PATH will do"
    fi

    packages=$(missing "$debian")
    if [ -n "$packages" ] && has apt-get && [ "$(id -u)" = 0 ]; then
        from_debian $packages
    elif [ -n "$packages" ]; then
        echo "attnd: left out, for want of root or apt-get: $packages. On Debian: sudo apt-get install $packages"
    fi
    if has npm; then
        from_npm
    else
        echo "attnd: left out, for want of npm: openapi-typescript and tsc"
    fi
    [ -z "$beside" ] || wait $beside
}

if [ "${1:-}" = --slow ]; then
    has kserve-python || install_kserve
    has perf_analyzer || install_perf_analyzer
fi
