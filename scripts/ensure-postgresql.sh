#!/bin/sh
# Install Debian's PostgreSQL, unless there is a server that the history's tests can start.
set -eu

command -v initdb >/dev/null && exit 0
for program in /usr/lib/postgresql/*/bin/initdb; do
    [ -x "$program" ] && exit 0
done
sh "$(dirname "$0")/apt-install.sh" postgresql openssl
