#!/bin/sh
# Make the certificates and the passwords of one cluster.
#
# Usage: make-secrets.sh FOLDER [NAME-OR-ADDRESS...]
#
# The certificates cover localhost, the names that Compose and Kubernetes use (in $NAMESPACE, by default ringyard), and
# all that was ever given for this folder. A second run renews them, and keeps the authorities and the passwords.
set -eu

fail() {
    echo "make-secrets.sh: $1" >&2
    exit 2
}

# Prints the certificate's entry for a name or an address.
alternative_name() {
    case $1 in
    "" | -* | *[!A-Za-z0-9.:*-]*) fail "'$1' is neither a host name nor an IP address" ;;
    *:*:*) echo "IP:$1" ;;
    *:*) fail "'$1' has a port; give only the name or the address" ;;
    *[!0-9.]*) echo "DNS:$1" ;;
    *) echo "IP:$1" ;;
    esac
}

new_certificate() {
    output=$(openssl req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
        -addext subjectKeyIdentifier=hash "$@" 2>&1) || fail "openssl failed: $output"
}

# Usage: authority NAME
authority() {
    [ -f "authority/$1.crt" ] || new_certificate -subj "/CN=Ringyard $1" -days 3650 \
        -keyout "authority/$1.key" -out "authority/$1.crt" \
        -addext basicConstraints=critical,CA:TRUE,pathlen:0 -addext keyUsage=critical,keyCertSign
}

# Usage: issue NAME AUTHORITY USES NAMES
issue() {
    new_certificate -subj "/CN=Ringyard $1" -days 730 -CA "authority/$2.crt" -CAkey "authority/$2.key" \
        -keyout "$work/$1.key" -out "$work/$1.crt" -addext authorityKeyIdentifier=keyid \
        -addext basicConstraints=critical,CA:FALSE -addext keyUsage=critical,digitalSignature \
        -addext "extendedKeyUsage=$3" -addext "subjectAltName=$4"
}

# Usage: publish FILE PART...
# Containers read these as users of their own, so it is the closed FOLDER that keeps others out.
publish() {
    file=$1
    shift
    cat "$@" >"$work/next"
    chmod 644 "$work/next"
    mv "$work/next" "$file"
}

[ $# -ge 1 ] || fail "usage: make-secrets.sh FOLDER [NAME-OR-ADDRESS...]"
folder=$1
shift
namespace=${NAMESPACE:-ringyard}
given=$(
    for name in localhost 127.0.0.1 "ringyard.$namespace.svc" "ringyard.$namespace.svc.cluster.local" \
        "*.ringyard-peers.$namespace.svc" "*.zookeeper.$namespace.svc" zookeeper-1 zookeeper-2 zookeeper-3 "$@"; do
        alternative_name "$name"
    done
)
[ -f "$folder/authority/ca.key" ] || [ ! -f "$folder/ca.crt" ] || fail "put $folder/authority back first"
[ -d "$folder/authority" ] || [ -z "$(ls -A "$folder" 2>/dev/null)" ] ||
    fail "$folder holds other files; name a new folder"

umask 077
mkdir -p "$folder/authority"
chmod 700 "$folder"
cd "$folder"
work=$(mktemp -d work.XXXXXX)
trap 'rm -rf "$work"' EXIT
touch authority/names
echo "$given" | sort -u - authority/names >"$work/names"
names=$(paste -s -d , "$work/names")

# ZooKeeper admits whoever its authority signed, so it does not share the one that clients trust.
authority ca
authority zookeeper-ca
issue server ca serverAuth "$names"
issue zookeeper zookeeper-ca serverAuth,clientAuth "$names"
issue client zookeeper-ca clientAuth DNS:ringyard
issue postgresql ca serverAuth DNS:postgresql
[ -s authority/postgresql-password ] || openssl rand -hex 24 >authority/postgresql-password
printf '[history]\npassword=%s\n' "$(cat authority/postgresql-password)" >"$work/pg_service.conf"
if [ ! -f authority/zookeeper-auth ]; then
    password=$(openssl rand -hex 24)
    echo "ringyard:$password" >authority/zookeeper-auth
fi
mv "$work/names" authority/names

install -d -m 755 replica proxy zookeeper postgresql
publish ca.crt authority/ca.crt
publish replica/ca.crt authority/ca.crt
publish replica/tls.key "$work/server.key"
publish replica/tls.crt "$work/server.crt"
publish replica/zookeeper-auth authority/zookeeper-auth
publish replica/zookeeper-ca.crt authority/zookeeper-ca.crt
publish replica/zookeeper-client.key "$work/client.key"
publish replica/zookeeper-client.crt "$work/client.crt"
publish replica/pg_service.conf "$work/pg_service.conf"
publish postgresql/password authority/postgresql-password
publish postgresql/tls.key "$work/postgresql.key"
publish postgresql/tls.crt "$work/postgresql.crt"
publish proxy/tls.pem "$work/server.crt" "$work/server.key"
publish zookeeper/ca.crt authority/zookeeper-ca.crt
publish zookeeper/keystore.pem "$work/zookeeper.key" "$work/zookeeper.crt"
echo "Wrote $folder. Clients need only $folder/ca.crt. The certificates last two years."
