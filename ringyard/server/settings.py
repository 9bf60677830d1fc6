"""How one replica is to run. Light to import."""

import ipaddress
import re
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, shown

_SERVER = r"(?:[A-Za-z0-9._-]+|\[[0-9a-fA-F:]+\])(?::[0-9]{1,5})?"
_ZOOKEEPER = re.compile(rf"zk://({_SERVER}(?:,{_SERVER})*)((?:/[A-Za-z0-9_][A-Za-z0-9._-]*)+)/?")
_ROOT_CHARS = 64
_ANY_ADDRESS = ("", "0.0.0.0", "::")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]{1,253}")

MAX_IN_FLIGHT = 2048
HISTORY_DAYS = 400


@dataclass(frozen=True)
class ZooKeeperAddress:
    servers: str
    root: str

    @property
    def on_loopback(self) -> bool:
        return all(is_loopback(re.sub(r":[0-9]+$", "", server).strip("[]")) for server in self.servers.split(","))


@dataclass(frozen=True)
class Settings:
    """The settings of one replica."""

    store: str
    """`zk://HOST:PORT[,HOST:PORT...]/ROOT`, or `sqlite:FOLDER`."""
    host: str
    port: int
    name: str | None = None
    advertise: str | None = None
    session_timeout: float = 4.0
    solve_budget: float = 5.0
    starving_after: float = 86_400.0
    reservation_depth: int = 10
    usage_half_life: float = 7 * 86_400.0
    max_in_flight: int = MAX_IN_FLIGHT
    tokens: Path | None = None
    insecure_no_tokens: bool = False
    insecure_no_tls: bool = False
    insecure_zookeeper: bool = False
    allowed_hosts: tuple[str, ...] = ()
    tls_cert: Path | None = None
    tls_key: Path | None = None
    tls_ca: Path | None = None
    zookeeper_auth_file: Path | None = None
    zookeeper_tls_ca: Path | None = None
    zookeeper_tls_cert: Path | None = None
    zookeeper_tls_key: Path | None = None
    plugins_dir: Path | None = None
    secrets_dir: Path | None = None
    secret_env: tuple[str, ...] = ()
    history: str | None = field(default=None, repr=False)
    """The URL of its database, which may hold a password."""
    history_retention: float = HISTORY_DAYS * 86_400.0

    def __post_init__(self) -> None:
        self.store_address()
        check_name(self.replica_name, "--name")
        if not 0.1 <= self.session_timeout <= 600:
            raise Invalid("--session-timeout: must be between 100ms and 10m")
        if not 0.01 <= self.solve_budget <= 300:
            raise Invalid("--solve-budget: must be between 10ms and 5m")
        if self.advertise is not None and "@" in self.advertise:
            raise Invalid("--advertise: the URL cannot hold a user or a password")
        if self.advertise is not None and not _is_base_url(self.advertise):
            raise Invalid(f"--advertise: {shown(self.advertise)} is not a URL such as http://10.0.0.5:7400")
        self._check_access()
        self._check_tls()
        if exposures := list(self._exposures()):
            raise Invalid(". ".join(exposures))
        check_allowances(self.plugins_dir, self.secrets_dir, self.secret_env)

    def _exposures(self) -> Iterator[str]:
        """What these settings leave open to the network, unless a flag accepts it."""
        listens_beyond, url, store = not is_loopback(self.host), urlsplit(self.url), self.store_address()
        if listens_beyond and not (self.tokens or self.insecure_no_tokens):
            yield (
                f"--listen: {shown(self.host)} is beyond loopback, where anyone could change the cluster; "
                "give --tokens FILE, or accept that with --insecure-no-tokens"
            )
        advertises_plain = url.scheme == "http" and not is_loopback(url.hostname or "")
        if (listens_beyond or advertises_plain) and not (self.tls_cert or self.insecure_no_tls):
            yield (
                f"{'--listen' if listens_beyond else '--advertise'}: plain HTTP beyond loopback shows tokens and "
                "requests to the network; give --tls-cert and --tls-key, or accept that with --insecure-no-tls"
            )
        if isinstance(store, Path) or self.insecure_zookeeper:
            return
        if (listens_beyond or not store.on_loopback) and not self.zookeeper_auth_file:
            yield (
                "--store: whoever reaches ZooKeeper could change the ledger, or pass for a replica; "
                "give --zookeeper-auth-file FILE, or accept that with --insecure-zookeeper"
            )
        if not (store.on_loopback or self.zookeeper_tls_ca):
            yield (
                "--store: ZooKeeper's password and the ledger would cross the network in the clear; "
                "give --zookeeper-tls-ca FILE, or accept that with --insecure-zookeeper"
            )

    def _check_access(self) -> None:
        for name in self.allowed_hosts:
            if not _HOST_NAME.fullmatch(name):
                raise Invalid(f"--allowed-host: {shown(name)} is not a name such as ringyard.example.org, with no port")
        if (self.zookeeper_auth_file or self.zookeeper_tls_ca) and isinstance(self.store_address(), Path):
            raise Invalid("the --zookeeper flags need a --store that starts with zk://")

    def _check_tls(self) -> None:
        if bool(self.tls_cert) != bool(self.tls_key):
            raise Invalid("--tls-cert and --tls-key go together")
        if self.tls_cert and urlsplit(self.url).scheme != "https":
            raise Invalid("--advertise: with --tls-cert, the URL must start with https://")
        if bool(self.zookeeper_tls_cert) != bool(self.zookeeper_tls_key):
            raise Invalid("--zookeeper-tls-cert and --zookeeper-tls-key go together")
        if self.zookeeper_tls_cert and not self.zookeeper_tls_ca:
            raise Invalid("--zookeeper-tls-cert needs --zookeeper-tls-ca, which turns TLS on")

    @property
    def url(self) -> str:
        """Where other replicas reach this one."""
        if self.advertise:
            return self.advertise.rstrip("/")
        host = socket.gethostname() if self.host in _ANY_ADDRESS else self.host
        scheme = "https" if self.tls_cert else "http"
        return f"{scheme}://[{host}]:{self.port}" if ":" in host else f"{scheme}://{host}:{self.port}"

    @property
    def replica_name(self) -> str:
        """The name decides the slice, so the default stays the same over a restart."""
        return self.name if self.name is not None else f"{socket.gethostname()}-{self.port}"

    def store_address(self) -> ZooKeeperAddress | Path:
        return parse_store(self.store)


def parse_store(store: str) -> ZooKeeperAddress | Path:
    if store.startswith("sqlite:") and (folder := store.removeprefix("sqlite:").removeprefix("//")):
        return Path(folder).expanduser()
    if "@" in store:
        raise Invalid("--store: the URL cannot hold a user or a password; use --zookeeper-auth-file")
    match = _ZOOKEEPER.fullmatch(store)
    if not match or any(not 0 < int(port) < 2**16 for port in re.findall(r":([0-9]+)(?:,|$)", match[1])):
        raise Invalid(f"--store: {shown(store)} is neither zk://HOST:PORT[,HOST:PORT...]/ROOT nor sqlite:FOLDER")
    if len(match[2]) > _ROOT_CHARS:
        raise Invalid(f"--store: the root is longer than the limit of {_ROOT_CHARS} characters")
    return ZooKeeperAddress(match[1], match[2])


def check_allowances(plugins_dir: Path | None, secrets_dir: Path | None, secret_env: tuple[str, ...]) -> None:
    for flag, folder in (("--plugins-dir", plugins_dir), ("--secrets-dir", secrets_dir)):
        if folder is not None and not folder.is_dir():
            raise Invalid(f"{flag}: {shown(str(folder))} is not a folder")
    if not all(name.isascii() and name.isidentifier() for name in secret_env):
        raise Invalid("--secret-env: give the names of environment variables, not their values")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and not parts.query
    except ValueError:
        return False
