"""Send one call to whichever replica answers, until a deadline.

Every call that passes through here may arrive more than once, so it must be safe to repeat.
"""

import asyncio
import os
import socket
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from random import Random
from typing import Any
from urllib.parse import quote, urlencode

import aiohttp
import tenacity
from yarl import URL

from ring.backoff import Backoff
from ringyard.api.replies import RingyardError
from ringyard.client import wire
from ringyard.client.errors import ApiError, Unavailable, error_from
from ringyard.client.loopback import OwnerCheckingConnector, PortTaken, ServerOwner
from ringyard.client.settings import Settings

BUSY = 429
TRY_AGAIN = frozenset({BUSY, 502, 503, 504})  # 502 and 504 come from a proxy in front of a replica.

CLUSTER_BUSY = "the cluster is busy"
NOT_HTTP = "the connection ended without an HTTP reply"
UNTRUSTED = "its certificate is not trusted"

_CONNECT_SECONDS = 3.0
_CONNECTIONS = 100
_BACKOFF = Backoff(0.1, 1.0)
_SILENT_REPLICAS_PER_CALL = 3

Query = Mapping[str, str | int | None]


@dataclass(frozen=True)
class Answer:
    status: int
    document: dict[str, Any]
    after_lost_send: bool
    """An earlier send of this call has no known outcome, and may still land."""

    def error(self) -> ApiError | None:
        return error_from(self.status, self.document) if self.status >= 300 else None

    def unwrap(self) -> dict[str, Any]:
        if error := self.error():
            raise error
        return self.document


@dataclass
class _Call:
    method: str
    target: str
    body: bytes | None
    deadline: float
    url_index: int
    held_seconds: float = 0.0
    """How long a replica may rightly be silent."""
    headers: Mapping[str, str] | None = None
    wants_stream: bool = False
    stream: aiohttp.ClientResponse | None = None
    lost_send: bool = False
    last_status: int | None = None
    retry_after_seconds: float = 0.0
    failures: dict[str, str] = field(default_factory=dict)


class _TryAgain(Exception):
    pass


class Transport:
    """The client's HTTP connections, with retries and failover between replicas."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._urls = settings.urls
        self.incarnation = ""
        """Of the ledger that calls are meant for; empty for any."""
        self._working_index = 0
        self._ever_connected = False
        self._owner = ServerOwner()
        self._sessions: dict[bool, aiohttp.ClientSession] = {}

    async def close(self) -> None:
        while self._sessions:
            await self._sessions.popitem()[1].close()

    async def call(
        self, method: str, *path: str, query: Query | None = None, body: object = None, held_seconds: float = 0.0
    ) -> Answer:
        """Return the first answer that a repeat would not change, error or not. A long poll gives `held_seconds`."""
        deadline = time.monotonic() + self._settings.timeout_seconds + held_seconds
        encoded = None if body is None else wire.encode(body)
        headers = {wire.INCARNATION_HEADER: self.incarnation} if self.incarnation else None
        return await self._send(
            _Call(method, _target(path, query or {}), encoded, deadline, self._working_index, held_seconds, headers)
        )

    async def open_stream(self, *path: str, query: Query, silent_seconds: float) -> aiohttp.ClientResponse:
        """Server-sent events, which the caller closes. Reading them fails after a silence of this length."""
        deadline = time.monotonic() + self._settings.timeout_seconds
        call = _Call(
            "GET", _target(path, query), None, deadline, self._working_index, silent_seconds, wants_stream=True
        )
        (await self._send(call)).unwrap()
        if call.stream is None:
            raise RingyardError("the answer is no stream of events; is the server a Ringyard replica?")
        return call.stream

    async def _send(self, call: _Call) -> Answer:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_TryAgain),
            wait=lambda state: max(call.retry_after_seconds, self._pause_after(state.attempt_number)),
            stop=lambda state: self._nobody_home(call) or time.monotonic() + state.upcoming_sleep >= call.deadline,
            reraise=True,
        )
        try:
            return await retrying(self._attempt, call)
        except _TryAgain:
            causes = "; ".join(f"{url}: {cause}" for url, cause in call.failures.items())
            summary = CLUSTER_BUSY if call.last_status == BUSY else "cannot reach the cluster"
            raise Unavailable(f"{summary} ({causes})", call.lost_send and call.method != "GET") from None

    def _pause_after(self, attempts: int) -> float:
        rounds, tried_in_round = divmod(attempts, len(self._urls))
        return 0.0 if tried_in_round else _BACKOFF.after(rounds, Random())

    def _nobody_home(self, call: _Call) -> bool:
        """If no URL has ever taken a connection, the address is likely wrong, and waiting would hide that."""
        return not self._ever_connected and len(call.failures) == len(set(self._urls))

    async def _attempt(self, call: _Call) -> Answer:
        url = self._urls[call.url_index]
        call.retry_after_seconds = 0.0
        try:
            status, headers, body = await self._exchange(url, call)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            raise self._failed(call, failure_text(error)) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            self._ever_connected = call.lost_send = True
            raise self._failed(call, failure_text(error)) from None
        self._ever_connected, call.last_status = True, status
        document = {} if status == 204 or call.stream else wire.decode_object(body)
        if status in TRY_AGAIN:
            call.lost_send |= status != BUSY
            call.retry_after_seconds = _retry_after_seconds(headers.get("Retry-After", ""))
            raise self._failed(call, error_from(status, document or {}).detail)
        if document is None:
            raise RingyardError(f"{url} answered with HTTP status {status} and no JSON; is it a Ringyard replica?")
        self._working_index = call.url_index
        return Answer(status, document, call.lost_send)

    def _failed(self, call: _Call, cause: str) -> _TryAgain:
        call.failures[self._urls[call.url_index]] = cause
        call.url_index = (call.url_index + 1) % len(self._urls)
        return _TryAgain()

    async def _exchange(self, url: str, call: _Call) -> tuple[int, Mapping[str, str], bytes]:
        # A replica that hangs must leave time for the others.
        share = self._settings.timeout_seconds / min(len(self._urls), _SILENT_REPLICAS_PER_CALL)
        remaining = max(call.deadline - time.monotonic(), 0.001)
        if call.wants_stream:
            seconds, silence = min(share, remaining), call.held_seconds
        else:
            seconds, silence = min(share + call.held_seconds, remaining), None
        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silence)
        async with asyncio.timeout(seconds):
            response = await self._open_session(call.held_seconds > 0).request(
                call.method,
                URL(url + call.target, encoded=True),
                data=call.body,
                headers=call.headers,
                timeout=timeout,
                allow_redirects=False,
            )
            if call.wants_stream and response.status == 200 and response.content_type == "text/event-stream":
                call.stream = response
                return response.status, response.headers, b""
            async with response:
                return response.status, response.headers, await response.read()

    def _open_session(self, held: bool) -> aiohttp.ClientSession:
        """Held calls have connections of their own, or enough of them would keep all other calls waiting."""
        if held not in self._sessions:
            headers = {"Content-Type": "application/json"}
            if self._settings.token:
                headers["Authorization"] = f"Bearer {self._settings.token}"
            connector = OwnerCheckingConnector(
                self._owner, ssl=self._settings.tls or True, limit=0 if held else _CONNECTIONS
            )
            self._sessions[held] = aiohttp.ClientSession(headers=headers, connector=connector)
        return self._sessions[held]


def _target(path: tuple[str, ...], query: Query) -> str:
    target = "/v1/" + "/".join(quote(segment, safe="") for segment in path)
    given = {name: value for name, value in query.items() if value is not None}
    return f"{target}?{urlencode(given)}" if given else target


def _retry_after_seconds(header: str) -> float:
    if header.isdecimal():
        return float(header)
    try:
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (ValueError, TypeError):
        return 0.0


def failure_text(error: Exception) -> str:
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        cause = getattr(error.certificate_error, "verify_message", "unknown cause")
        return f"{UNTRUSTED}: {cause}; RINGYARD_CA names the authority to trust"
    if isinstance(error, aiohttp.ClientConnectorError) and isinstance(error.os_error, PortTaken):
        return str(error.os_error)
    if isinstance(error, aiohttp.ClientSSLError):
        return f"TLS failed: {error.__cause__ or error}"
    if isinstance(error, aiohttp.ClientConnectorDNSError | socket.gaierror | UnicodeError):
        return "unknown host name"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno).lower()
    return NOT_HTTP
