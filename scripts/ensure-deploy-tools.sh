#!/bin/sh
# Install what tests/deploy needs, apart from ZooKeeper. Usage: ensure-deploy-tools.sh PYTHON
# Debian's packages go to the system, and all else under $RINGYARD_DEPLOY_TOOLS.
set -eu
python=$1
checkout=$(dirname "$0")/..
tools=${RINGYARD_DEPLOY_TOOLS:-$HOME/.cache/ringyard-deploy}
conda_packages="docker-compose=5.5.1 kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16"
PATH=$tools/conda/bin:$PATH:/usr/sbin

have() {
    for program; do
        command -v "$program" >/dev/null || return 1
    done
}

debian_packages=
have haproxy || debian_packages="$debian_packages haproxy"
have openssl || debian_packages="$debian_packages openssl"
have systemd-analyze systemctl systemd-sysusers || debian_packages="$debian_packages systemd"
[ -z "$debian_packages" ] || sh "$checkout/scripts/apt-install.sh" $debian_packages

if ! have docker-compose kubectl kube-apiserver kube-controller-manager etcd; then
    if ! have micromamba; then
        echo "Install micromamba and run this again, or put the programs of these conda-forge packages on PATH:" >&2
        echo "    $conda_packages" >&2
        exit 1
    fi
    echo "Installing $conda_packages with micromamba" >&2
    micromamba create --yes --quiet --prefix "$tools/conda" --override-channels --channel conda-forge $conda_packages
fi

# The image's install steps run from these wheels, so that the tests themselves reach no network.
wanted=$({ "$python" --version && cat "$checkout/pyproject.toml" "$checkout/constraints.txt"; } | cksum)
if [ "$(cat "$tools/wheels/.for" 2>/dev/null)" != "$wanted" ]; then
    echo "Downloading the wheels that the image installs" >&2
    "$python" -m pip download --quiet --disable-pip-version-check --dest "$tools/wheels" \
        --constraint "$checkout/constraints.txt" "$checkout" hatchling
    echo "$wanted" >"$tools/wheels/.for"
fi
