#!/bin/sh
# Run PostgreSQL for Ringyard's history: one database, one role, and only TLS with a password over the network.
#
#   POSTGRESQL_DATA     a lasting folder
#   POSTGRESQL_SECRETS  the folder `postgresql` of make-secrets.sh
#
# Arguments go to `postgres`.
set -eu
umask 077
cluster=$POSTGRESQL_DATA/cluster
run=${TMPDIR:-/tmp}/postgresql

# Under another name until it is whole, so that an interrupted first start is simply repeated.
if [ ! -d "$cluster" ]; then
    rm -rf "$cluster.new"
    initdb --pgdata "$cluster.new" --username postgres --encoding UTF8 --no-locale --auth reject --data-checksums
    postgres --single -D "$cluster.new" -c exit_on_error=on -c log_min_error_statement=panic postgres >/dev/null <<SQL
CREATE ROLE ringyard LOGIN PASSWORD '$(cat "$POSTGRESQL_SECRETS/password")'
CREATE DATABASE ringyard OWNER ringyard
SQL
    mv "$cluster.new" "$cluster"
fi

# The server refuses a data folder or a key that others may touch, and mounts leave both so.
chmod 700 "$cluster"
mkdir -p "$run"
install -m 600 "$POSTGRESQL_SECRETS/tls.key" "$run/tls.key"
cat >"$run/hba.conf" <<RULES
local all postgres peer
hostssl ringyard ringyard all scram-sha-256
RULES

exec postgres -D "$cluster" -c hba_file="$run/hba.conf" -c unix_socket_directories="$run" -c listen_addresses='*' \
    -c ssl=on -c ssl_cert_file="$POSTGRESQL_SECRETS/tls.crt" -c ssl_key_file="$run/tls.key" "$@"
