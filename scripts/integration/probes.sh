#!/bin/sh
# Install the servers that tests/integration/probes asks. Usage: probes.sh PYTHON
# They are Debian's builds, unpacked under $RINGYARD_PROBE_SERVERS: installing them would start them as services.
set -eu
checkout=$(dirname "$0")/../..
folder=${RINGYARD_PROBE_SERVERS:-$HOME/.cache/ringyard-probes}
servers="prometheus influxdb clickhouse-server clickhouse-common zabbix-frontend-php zabbix-server-pgsql dnsmasq-base"
needed="postgresql php-cli php-pgsql php-bcmath php-mbstring php-xml tzdata"
needed="$needed $(apt-cache depends --important clickhouse-server clickhouse-common dnsmasq-base 2>/dev/null |
    sed -n 's/^  Depends: \(lib.*\)/\1/p' | sort -u)"

missing=
for package in $needed; do
    dpkg-query --show --showformat '${Status}' "$package" 2>/dev/null | grep -q 'ok installed' ||
        missing="$missing $package"
done
if [ -n "$missing" ]; then
    sh "$checkout/scripts/apt-install.sh" $missing
    # The lists of packages may have been empty until now, and so the libraries unknown.
    [ -n "${SECOND_PASS:-}" ] || SECOND_PASS=1 exec sh "$0" "$@"
fi

if [ "$(cat "$folder/.has" 2>/dev/null)" != "$servers" ]; then
    echo "Unpacking $servers into $folder" >&2
    downloads=$(mktemp -d)
    trap 'rm -r "$downloads"' EXIT
    chmod 777 "$downloads"
    (cd "$downloads" && apt-get download -qq $servers)
    mkdir -p "$folder"
    for archive in "$downloads"/*.deb; do
        dpkg-deb --extract "$archive" "$folder"
    done
    # Debian's build of Zabbix looks for its settings only in /etc.
    sed -i "s/CConfigFile::CONFIG_FILE_PATH/getenv('ZABBIX_CONFIG')/" \
        "$folder/usr/share/zabbix/include/classes/core/ZBase.php"
    echo "$servers" >"$folder/.has"
fi
