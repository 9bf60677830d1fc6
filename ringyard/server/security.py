"""Read the files that a replica's security settings name, and read them again when they change."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import urlsplit

from ring import tls
from ring.zookeeper import Credentials, parse_credentials
from ringyard.server.access.gates import BrowserGate, Gate, OwnerGate, TokenGate
from ringyard.server.access.tokens import Keyring, read_tokens
from ringyard.server.settings import Settings
from scheduler.model.errors import Invalid

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.5
_CREDENTIALS_BYTES = 4096


class Security:
    """A replica's TLS contexts and tokens.

    Raises `Invalid` for a file that cannot be used, before the replica listens or joins.
    """

    def __init__(self, settings: Settings) -> None:
        self._name = settings.replica_name
        self._watched: list[_Watched] = []
        self.gate = self._gate(settings)
        self.listener_tls = self._listener_tls(settings)
        self.peer_tls = _tls("--tls-ca", tls.client_context, settings.tls_ca) if settings.tls_ca else None
        self.zookeeper_credentials = _credentials(settings.zookeeper_auth_file)
        self.zookeeper_tls = None
        if settings.zookeeper_tls_ca:
            files = (settings.zookeeper_tls_ca, settings.zookeeper_tls_cert, settings.zookeeper_tls_key)
            self.zookeeper_tls = _tls("TLS to ZooKeeper", tls.client_context, *files)

    async def follow_files(self) -> None:
        while self._watched:
            await asyncio.sleep(_CHECK_SECONDS)
            for watched in self._watched:
                try:
                    if await asyncio.to_thread(watched.reload):
                        log.info("%s: read %s again", self._name, watched.paths[0])
                except Invalid as error:
                    log.error("%s: %s; what was read before stays in force", self._name, error.detail)

    def _gate(self, settings: Settings) -> Gate:
        path = settings.tokens
        if path is None:
            own_names = (socket.gethostname(), settings.host, urlsplit(settings.url).hostname or "localhost")
            gate = BrowserGate((*own_names, *settings.allowed_hosts))
            return gate if settings.insecure_no_tokens else OwnerGate(gate)
        keyring = Keyring(())
        self._watched.append(_Watched([path], lambda: keyring.replace(read_tokens(path))))
        return TokenGate(keyring)

    def _listener_tls(self, settings: Settings) -> ssl.SSLContext | None:
        cert, key = settings.tls_cert, settings.tls_key
        if cert is None or key is None:
            return None

        def load() -> None:
            self._newest_tls = _tls("--tls-cert, --tls-key", tls.server_context, cert, key)

        def use_newest(connection: ssl.SSLObject | ssl.SSLSocket, _name: str | None, _context: object) -> None:
            connection.context = self._newest_tls

        self._watched.append(_Watched([cert, key], load))
        self._newest_tls.sni_callback = use_newest  # Called in every handshake, with or without a name.
        return self._newest_tls


class _Watched:
    def __init__(self, paths: Sequence[Path], load: Callable[[], None]) -> None:
        self.paths = paths
        self._load = load
        self._seen: list[object] = []
        self.reload()

    def reload(self) -> bool:
        # Taken before reading, so that a change during the read is seen next time.
        stamps = [_stamp(path) for path in self.paths]
        if stamps == self._seen:
            return False
        self._seen = stamps
        self._load()
        return True


def _stamp(path: Path) -> object:
    try:
        path.open("rb").close()  # So that a failure to open it, such as for want of descriptors, is tried again.
        status = path.stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _tls(flags: str, make: Callable[..., ssl.SSLContext], *paths: Path | None) -> ssl.SSLContext:
    try:
        return make(*paths)
    except tls.BadTlsFile as error:
        raise Invalid(f"{flags}: {error}") from None


def _credentials(path: Path | None) -> Credentials | None:
    if path is None:
        return None
    try:
        with path.open("rb") as file:
            return parse_credentials(file.read(_CREDENTIALS_BYTES))
    except OSError as error:
        raise Invalid(f"--zookeeper-auth-file: cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise Invalid(f"--zookeeper-auth-file: {path}: {error}") from None
