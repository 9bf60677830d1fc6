"""A connector that does not follow a loopback port to another user.

Once a local replica has stopped, any user can listen on its port, and would get the tokens of its clients and give
commands to its workers. TLS rules that out by itself.
"""

import asyncio
import errno
import ipaddress
import os
from typing import Any
from weakref import WeakSet

import aiohttp

from ring.socket_owners import listener_uid, peer_uid


class PortTaken(OSError):
    """Another user listens where the cluster was."""


class ServerOwner:
    """The user whom a client first found on loopback. Its own user and root may take that one's place."""

    def __init__(self) -> None:
        self._uid: int | None = None
        self._checked: WeakSet[asyncio.BaseTransport] = WeakSet()

    def check(self, transport: asyncio.BaseTransport) -> None:
        if transport in self._checked:
            return
        server = transport.get_extra_info("peername")
        if server and ipaddress.ip_address(server[0]).is_loopback:
            uid = peer_uid(transport)
            if uid is None:  # The connection has yet to be accepted.
                uid = listener_uid(server)
            if self._uid is None:
                self._uid = uid
            elif uid is None:
                raise ConnectionResetError(errno.ECONNRESET, os.strerror(errno.ECONNRESET))
            elif uid not in (self._uid, os.geteuid(), 0):
                raise PortTaken(f"user {uid} listens there, but the cluster ran as user {self._uid}")
        self._checked.add(transport)


class OwnerCheckingConnector(aiohttp.TCPConnector):
    def __init__(self, owner: ServerOwner, **options: Any) -> None:
        super().__init__(**options)
        self._owner = owner

    async def connect(self, req: aiohttp.ClientRequest, *args: Any, **options: Any) -> aiohttp.connector.Connection:
        connection = await super().connect(req, *args, **options)
        try:
            if connection.transport and not req.is_ssl():
                self._owner.check(connection.transport)
        except OSError as error:
            connection.close()
            raise aiohttp.ClientConnectorError(req.connection_key, error) from None
        return connection
