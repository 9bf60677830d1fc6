#!/bin/sh
# Install what the tests of the agent need. They use Docker's client, and no engine.
set -eu

command -v docker >/dev/null || sh "$(dirname "$0")/../apt-install.sh" docker.io
