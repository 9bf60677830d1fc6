"""The link's channels, as aiohttp WebSockets on each replica's own port.

Each side proves that it has the cluster's secret, without sending it. A proof holds for one incarnation of a replica.
"""

import asyncio
import contextlib
import logging
import secrets

import aiohttp
from aiohttp import web

from ring.errors import Fault
from ring.hashring import RingMember
from ring.link import FRAME_BYTES, Channel, Link, LinkSecret
from ring.membership import Membership

log = logging.getLogger(__name__)

LINK_PATH = "/internal/link"
_INCARNATION = "Ringyard-Incarnation"
_FROM = "Ringyard-From"
_NONCE = "Ringyard-Nonce"
_PROOF = "Ringyard-Proof"
_DIAL_SECONDS = 3.0
_CLOSE_SECONDS = 0.5


class _SocketChannel:
    def __init__(self, socket: aiohttp.ClientWebSocketResponse | web.WebSocketResponse) -> None:
        self._socket = socket

    async def send(self, frame: bytes) -> None:
        await self._socket.send_bytes(frame)

    async def receive(self) -> bytes | None:
        try:
            message = await self._socket.receive()
        except ConnectionError:  # aiohttp answers pings in here, and the peer may have hung up since.
            return None
        return bytes(message.data) if message.type is aiohttp.WSMsgType.BINARY else None

    async def close(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_SECONDS):
                await self._socket.close()


class WebSockets:
    """Opens and accepts channels. One that is silent for one and a half `heartbeat`s is closed."""

    def __init__(self, name: str, session: aiohttp.ClientSession, heartbeat: float, secret: LinkSecret) -> None:
        self._secret = secret
        self._complaints: dict[str, str] = {}
        self._name = name
        self._session = session
        self._heartbeat = heartbeat

    async def dial(self, member: RingMember) -> Channel:
        try:
            async with asyncio.timeout(_DIAL_SECONDS):
                channel = await self._open(member)
        except (aiohttp.ClientError, TimeoutError, Fault) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                self._complain(member, f"TLS failed; check --tls-ca and --advertise: {error.__cause__}")
            elif isinstance(error, aiohttp.WSServerHandshakeError) and error.status == web.HTTPForbidden.status_code:
                self._secret.forget()
                self._complain(member, "it refuses this replica's proof of the cluster's secret")
            raise ConnectionError(f"{member.url}: {type(error).__name__}") from None
        self._complaints.pop(member.name, None)
        return channel

    async def accept(self, request: web.Request, link: Link, membership: Membership) -> web.StreamResponse:
        # A restarted or different replica at the same address must not answer for the one that the ring lists.
        seat = membership.seat
        if seat is None or request.headers.get(_INCARNATION) != seat.incarnation:
            raise web.HTTPNotFound
        subject = f"{seat.incarnation} {request.headers.get(_NONCE)}"
        try:
            if not await self._secret.verify(
                f"dial {subject}", request.headers.get(_PROOF, "").encode(errors="replace")
            ):
                raise web.HTTPForbidden
            own_proof = await self._secret.sign(f"accept {subject}")
        except Fault:
            raise web.HTTPServiceUnavailable from None
        socket = web.WebSocketResponse(heartbeat=self._heartbeat, max_msg_size=FRAME_BYTES, compress=False)
        channel = _SocketChannel(socket)
        try:
            await socket.prepare(request)
            await channel.send(own_proof)
        except ConnectionError:
            raise web.HTTPServiceUnavailable from None
        await link.accept(channel)
        await channel.close()
        return socket

    async def _open(self, member: RingMember) -> Channel:
        nonce = secrets.token_hex(16)
        subject = f"{member.incarnation} {nonce}"
        proof = await self._secret.sign(f"dial {subject}")
        socket = await self._session.ws_connect(
            member.url + LINK_PATH,
            headers={_INCARNATION: member.incarnation, _FROM: self._name, _NONCE: nonce, _PROOF: proof.decode()},
            heartbeat=self._heartbeat,
            max_msg_size=FRAME_BYTES,
        )
        channel = _SocketChannel(socket)
        try:
            if not await self._secret.verify(f"accept {subject}", await channel.receive() or b""):
                raise ConnectionError(f"{member.url} did not prove that it has the cluster's secret")
        except BaseException:
            await channel.close()
            raise
        return channel

    def _complain(self, member: RingMember, cause: str) -> None:
        """Once, and not at every attempt."""
        if self._complaints.get(member.name) != cause:
            self._complaints[member.name] = cause
            log.warning("%s: no link to %s at %s: %s", self._name, member.name, member.url, cause)
