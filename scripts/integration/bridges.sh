#!/bin/sh
# Install the servers that the bridges are tested against, under $RINGYARD_BRIDGE_TOOLS. Usage: bridges.sh PYTHON
set -eu
python=$1
checkout=$(dirname "$0")/../..
tools=${RINGYARD_BRIDGE_TOOLS:-$HOME/.cache/ringyard-bridges}
conda_packages="kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd=3.4.16"
openstack_packages="openstack-placement==16.0.0 keystone==30.0.0 nova==34.0.0 gunicorn==27.0.1"
# Nova's filter imports Ringyard's client from the checkout.
client_packages=$(grep -E '^(aiohttp|msgspec|tenacity)==' "$checkout/constraints.txt" | xargs)
mkdir -p "$tools"

command -v openssl >/dev/null || sh "$checkout/scripts/apt-install.sh" openssl

if [ ! -x "$tools/kubernetes/bin/kube-scheduler" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "Install micromamba and run this again, or make a conda environment in $tools/kubernetes with:" >&2
        echo "    $conda_packages" >&2
        exit 1
    fi
    echo "Installing $conda_packages with micromamba" >&2
    micromamba create --yes --quiet --prefix "$tools/kubernetes" --override-channels --channel conda-forge $conda_packages
fi

# OpenStack gets an environment of its own, as it has in production.
if [ "$(cat "$tools/openstack/.has" 2>/dev/null)" != "$openstack_packages $client_packages" ]; then
    echo "Installing $openstack_packages" >&2
    [ -x "$tools/openstack/bin/pip" ] || sh "$checkout/scripts/make-venv.sh" "$python" "$tools/openstack"
    "$tools/openstack/bin/pip" install --quiet --disable-pip-version-check --no-compile $openstack_packages $client_packages
    echo "$openstack_packages $client_packages" >"$tools/openstack/.has"
fi
