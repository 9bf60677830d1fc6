"""Credentials and TLS for ZooKeeper, and closing a tree to everyone without those credentials."""

import asyncio
import contextlib
import logging
import re
import socket
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from kazoo.protocol import serialization as requests
from kazoo.security import ACL, CREATOR_ALL_ACL

from ring.link_secret import SECRET_PATH
from ring.store import ANY_VERSION
from ring.zookeeper_wire import PollingHandler

log = logging.getLogger(__name__)

_USER_CHARS = 28  # So that the access list fits the room that ring.store allows in a Create.
_CREDENTIALS = re.compile(rf"([A-Za-z0-9._-]{{1,{_USER_CHARS}}}):([ -~]{{1,1024}})")
_CLOSED = b"closed"
_NODES_AT_ONCE = 32

Send = Callable[[object], Awaitable[Any]]
"""Gives None for a node that does not exist."""


@dataclass(frozen=True)
class Credentials:
    user: str
    password: str = field(repr=False)


def parse_credentials(data: bytes) -> Credentials:
    match = _CREDENTIALS.fullmatch(data.decode("utf-8-sig", "replace").strip())
    if match is None:
        raise ValueError(
            f"expected one line, USER:PASSWORD, with a user of up to {_USER_CHARS} of A-Z a-z 0-9 . _ - "
            "and a password of up to 1024 ASCII characters"
        )
    return Credentials(match[1], match[2])


async def close_tree(send: Send, root: str) -> list[ACL]:
    """Give every node the session's own access list, and return that list.

    Access lists are not inherited, so each node needs one. The root's data says that the walk once ended, so a walk
    that is cut short is made again.
    """
    mark, _ = await send(requests.GetData(root, None))
    acl, _ = await send(requests.GetACL(root))
    if mark == _CLOSED and all(entry.id.scheme == "digest" for entry in acl):
        return list(acl)
    log.info("closing %s in ZooKeeper to clients without the credentials", root)
    await send(requests.SetData(root, b"", ANY_VERSION))
    # The server says how it hashes the password. It would also admit our TLS certificate, which others may share.
    await send(requests.SetACL(root, CREATOR_ALL_ACL, ANY_VERSION))
    acl = [entry for entry in (await send(requests.GetACL(root)))[0] if entry.id.scheme == "digest"]
    await _close_nodes(send, [root], acl)
    await send(requests.Delete(root + SECRET_PATH, ANY_VERSION))  # Anyone could have read it.
    await send(requests.SetData(root, _CLOSED, ANY_VERSION))
    return acl


async def _close_nodes(send: Send, paths: list[str], acl: list[ACL]) -> None:
    async def close(path: str) -> list[str]:
        # Closed before it is listed, so that no open child can be added unseen.
        status = await send(requests.SetACL(path, acl, ANY_VERSION))
        names = await send(requests.GetChildren(path, None)) if status and status.numChildren else None
        return [f"{path}/{name}" for name in names or ()]

    while paths:
        paths, part = paths[:-_NODES_AT_ONCE], paths[-_NODES_AT_ONCE:]
        for children in await asyncio.gather(*map(close, part)):
            paths += children


class TlsHandler(PollingHandler):
    """kazoo's own TLS also trusts the system's authorities, and overlooks replies that are already decrypted."""

    def __init__(self, context: ssl.SSLContext) -> None:
        super().__init__()
        self._context = context
        self._failures: dict[object, str] = {}

    def create_connection(self, address: tuple[str, int], hostname: str, timeout: float, **_: object) -> socket.socket:
        with contextlib.closing(super().create_connection(address, timeout=timeout)) as plain:
            try:
                secured = self._context.wrap_socket(plain, server_hostname=hostname)
            except OSError as error:
                cause = getattr(error, "verify_message", None) or getattr(error, "reason", None) or "no handshake"
                if self._failures.get(address) != cause:
                    log.error("TLS to ZooKeeper at %s:%d failed: %s", hostname, address[1], cause)
                self._failures[address] = cause
                raise
        self._failures.pop(address, None)
        return secured

    def select(self, read: list[Any], write: list[Any], errors: list[Any], timeout: float) -> tuple[list[Any], ...]:
        decrypted = [each for each in read if isinstance(each, ssl.SSLSocket) and each.pending()]
        return (decrypted, [], []) if decrypted else super().select(read, write, errors, timeout)
