#!/bin/sh
# Install Debian's ZooKeeper unless the launcher already finds one. Usage: ensure-zookeeper.sh PYTHON
set -eu
python=$1

find_zookeeper() {
    "$python" - <<'PYTHON'
import sys
from ringyard.local.errors import LaunchFailed
from ringyard.local.zookeeper import find_installation

try:
    find_installation()
except LaunchFailed as failure:
    sys.exit(failure.detail)
PYTHON
}

find_zookeeper && exit 0
# Whoever named a jar wants that one, and has just been told what is wrong with it.
[ -z "${RINGYARD_ZOOKEEPER_JAR:-}" ] || exit 1
sh "$(dirname "$0")/apt-install.sh" zookeeper
find_zookeeper
