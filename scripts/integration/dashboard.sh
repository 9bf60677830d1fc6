#!/bin/sh
# Install what the tests of the dashboard and the metrics need. Usage: dashboard.sh PYTHON
# Playwright only drives Debian's Chromium; it downloads no browser of its own.
set -eu
python=$1

packages=
command -v chromium >/dev/null || packages="$packages chromium fonts-dejavu-core"
command -v prometheus >/dev/null && command -v promtool >/dev/null || packages="$packages prometheus"
[ -z "$packages" ] || sh "$(dirname "$0")/../apt-install.sh" $packages

"$python" -m pip install --quiet --disable-pip-version-check playwright==1.66.1
