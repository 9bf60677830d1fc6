#!/bin/sh
# Install Debian packages without questions. Usage: apt-install.sh PACKAGE...
set -eu

if ! command -v apt-get >/dev/null; then
    echo "This machine has no apt-get; install the equivalent of: $*" >&2
    exit 1
fi
as_root=
[ "$(id -u)" -eq 0 ] || as_root=sudo

echo "Installing $* with apt-get" >&2
# One unreachable source fails the update, though the others may have all that we need.
$as_root apt-get update -qq || true
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends "$@"
