#!/bin/sh
# Build the disk of the Debian 12 guest that tests/guest boots. It needs root. Usage: build-guest.sh PYTHON
# All goes under $RINGYARD_GUEST. The system is built once, and the checkout is installed into it at each call.
set -eu
python=$1
checkout=$(dirname "$0")/..
cache=${RINGYARD_GUEST:-$HOME/.cache/ringyard-guest}
root=$cache/root
packages="systemd-sysv udev dbus linux-image-cloud-amd64 qemu-guest-agent curl iptables procps busybox-static
    podman crun containernetworking-plugins docker.io apparmor zookeeper haproxy"
compose_package=docker-compose=5.5.1 # From conda-forge. Debian 12 has only version 1, which cannot read the file.
PATH=$PATH:/usr/sbin

fail() {
    echo "build-guest.sh: $1" >&2
    exit 2
}

# Java's installation needs /proc. The mount ends with the namespace.
inside() {
    unshare --mount --pid --fork --mount-proc="$root/proc" chroot "$root" \
        env -i PATH=/usr/sbin:/usr/bin DEBIAN_FRONTEND=noninteractive "$@"
}

# Usage: once STEP WANTED
# Runs the step, unless it has been completed for the same WANTED.
once() {
    [ "$(cat "$cache/$1.done" 2>/dev/null)" != "$2" ] || return 0
    echo "Building the guest: $1" >&2
    "$1"
    echo "$2" >"$cache/$1.done"
}

debian() {
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | head -n 1)
    [ -n "$mirror" ] || fail "apt knows no mirror of Debian. Add one, and run apt-get update"
    rm -rf "$root" "$cache"/*.done
    debootstrap --arch=amd64 --variant=minbase bookworm "$root" "$mirror"
}

# Debian with only Python, which stands in for the base image of deploy/Dockerfile.
base_image() {
    printf '#!/bin/sh\nexit 101\n' >"$root/usr/sbin/policy-rc.d" # No package may start its service on this machine.
    chmod +x "$root/usr/sbin/policy-rc.d"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/unsafe-io"
    apt-config dump Acquire::http >"$root/etc/apt/apt.conf.d/proxy"
    cp /etc/hosts "$root/etc/hosts"
    inside apt-get update
    inside apt-get install --yes --no-install-recommends python3-venv python-is-python3
    tar --create --file "$cache/python.tar" --directory "$root" --exclude ./dev --exclude ./var \
        --exclude ./usr/share/doc --exclude ./usr/share/locale --exclude ./usr/share/man .
    mv "$cache/python.tar" "$root/srv/"
}

services() {
    mkdir -p "$root/etc/initramfs-tools/conf.d"
    echo MODULES=list >"$root/etc/initramfs-tools/conf.d/small"
    printf '%s\n' virtio_pci virtio_blk ext4 >"$root/etc/initramfs-tools/modules"
    inside apt-get install --yes --no-install-recommends -o Dpkg::Options::=--force-confold $packages
    inside apt-get clean
    # The tests start what they need. The rest would only cost time.
    inside systemctl disable apparmor.service docker.service docker.socket containerd.service haproxy.service
    inside systemctl mask apt-daily.timer apt-daily-upgrade.timer podman-auto-update.timer podman-restart.service
}

compose() {
    command -v micromamba >/dev/null || fail "install micromamba, which fetches $compose_package"
    micromamba create --yes --quiet --prefix "$cache/conda" --override-channels --channel conda-forge "$compose_package"
    install -D -t "$root/usr/local/lib/docker/cli-plugins" "$cache/conda/bin/docker-compose"
}

dependencies() {
    "$python" -m pip download --quiet --disable-pip-version-check --dest "$root/srv/wheels" --python-version 3.11 \
        --only-binary :all: --constraint "$checkout/constraints.txt" "$checkout" hatchling
    inside python3 -m venv --clear /opt/ringyard
}

[ "$(id -u)" -eq 0 ] || fail "debootstrap and chroot need root"
[ "$(uname -m)" = x86_64 ] || fail "the guest is built by running its programs, so this machine must be x86_64"
for program in debootstrap qemu-system-x86_64 mkfs.ext4; do
    command -v "$program" >/dev/null || sh "$checkout/scripts/apt-install.sh" debootstrap qemu-system-x86 e2fsprogs
done

mkdir -p "$cache"
once debian bookworm
once base_image python3
once services "$packages"
once compose "$compose_package"
once dependencies "$(cat "$checkout/pyproject.toml" "$checkout/constraints.txt" | cksum)"

# Here and not in the guest, where compiling takes ten times as long.
rm -rf "$root/srv/checkout" "$root/srv/bytecode" "$cache/disk.img"
mkdir "$root/srv/checkout"
tar --create --directory "$checkout" --exclude __pycache__ --exclude deploy/secrets --exclude deploy/compose/.env \
    .dockerignore deploy $(sed -n 's/^!//p' "$checkout/.dockerignore") | tar --extract --directory "$root/srv/checkout"
inside /opt/ringyard/bin/pip install --quiet --disable-pip-version-check --no-index --find-links /srv/wheels \
    --constraint /srv/checkout/constraints.txt /srv/checkout
inside env PYTHONPYCACHEPREFIX=/srv/bytecode /opt/ringyard/bin/python - <"$checkout/tests/guest/bytecode.py"
mkfs.ext4 -q -O ^has_journal -d "$root" "$cache/disk.img" 8G
