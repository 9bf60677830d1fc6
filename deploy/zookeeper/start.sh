#!/bin/sh
# Run one ZooKeeper node in the foreground. docs/reference/deploy.md lists the settings.
set -eu

fail() {
    echo "start.sh: $1" >&2
    exit 2
}

id=${ZOOKEEPER_ID:?"set it to the place of this node in ZOOKEEPER_SERVERS, from 1"}
servers=${ZOOKEEPER_SERVERS:?"set it to the names of all nodes, with commas between"}
data=${ZOOKEEPER_DATA:?"set it to the folder for the ledger"}
secrets=${ZOOKEEPER_SECRETS:?"set it to the zookeeper folder that make-secrets.sh wrote"}
heap=${ZOOKEEPER_HEAP:-3g}
config=${TMPDIR:-/tmp}/zoo.cfg

count=0 listed=
{
    cat "$(dirname "$0")/zoo.cfg"
    echo "dataDir=$data"
    echo "secureClientPortAddress=${ZOOKEEPER_LISTEN:-0.0.0.0}"
    echo "clientPortAddress=${ZOOKEEPER_STATUS_ADDRESS:-127.0.0.1}"
    for prefix in ssl ssl.quorum; do
        echo "$prefix.keyStore.location=$secrets/keystore.pem"
        echo "$prefix.trustStore.location=$secrets/ca.crt"
    done
    for server in $(echo "$servers" | tr , ' '); do
        count=$((count + 1))
        echo "server.$count=$server:2888:3888"
        [ "$count" != "$id" ] || listed=yes
    done
} >"$config"

[ -n "$listed" ] || fail "ZOOKEEPER_ID is '$id', but ZOOKEEPER_SERVERS has nodes 1 to $count"
# ZooKeeper itself would start, and then fail every handshake.
for file in keystore.pem ca.crt; do
    [ -r "$secrets/$file" ] || fail "cannot read $secrets/$file, which make-secrets.sh writes"
done
[ -s "$data/myid" ] || echo "$id" >"$data/myid"
[ "$(cat "$data/myid")" = "$id" ] || fail "$data belongs to node $(cat "$data/myid"), not to node $id"

# The default classpath is that of the `zookeeper` image, which starts in the release's folder.
# A node that is out of memory exits: limping on, it would keep its sessions and answer nothing.
# A new container's name resolves late and to a new address, hence the endless binding and the short DNS cache.
exec java "-Xms$heap" "-Xmx$heap" -XX:+ExitOnOutOfMemoryError -XX:+UseG1GC -XX:-UsePerfData \
    -Dzookeeper.electionPortBindRetry=0 -Dsun.net.inetaddr.ttl=5 -Dzookeeper.jmx.log4j.disable=true \
    -cp "${ZOOKEEPER_CLASSPATH:-/conf:lib/*}" org.apache.zookeeper.server.quorum.QuorumPeerMain "$config"
