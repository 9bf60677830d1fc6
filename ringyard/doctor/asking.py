"""The doctor's calls. Each goes once, to an address that the user named, and never to one that a server names."""

import asyncio
import time
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import aiohttp

from ringyard.client import wire
from ringyard.client.settings import Settings
from ringyard.client.transport import failure_text

_REPLY_BYTES = 32 * 2**20
_STATUS_BYTES = 4096
SAMPLE = 1000
_PATHS = {
    "health": "/healthz",
    "readiness": "/readyz",
    "cluster": "/v1/cluster",
    "failures": "/v1/cluster/health",
    "hosts": f"/v1/hosts?limit={SAMPLE}",
    "policies": f"/v1/policies?limit={SAMPLE}",
    "probes": f"/v1/probes?limit={SAMPLE}",
    "tenants": f"/v1/tenants?limit={SAMPLE}",
    "profiles": "/v1/profiles?limit=1",
    "misplaced": "/v1/misplaced?budget=1s",
}


@dataclass(frozen=True)
class Reply:
    status: int = 0
    """0 if there was none."""
    document: dict[str, Any] = field(default_factory=dict)
    failure: str = ""
    clock_ahead_seconds: float = 0.0

    @property
    def detail(self) -> str:
        return self.failure or str(self.document.get("detail", f"HTTP status {self.status}"))

    @property
    def items(self) -> list[dict[str, Any]]:
        return list(self.document.get("items", ()))


@dataclass(frozen=True)
class Visit:
    url: str
    health: Reply
    readiness: Reply = Reply()
    cluster: Reply = Reply()
    hosts: Reply = Reply()
    policies: Reply = Reply()
    probes: Reply = Reply()
    tenants: Reply = Reply()
    profiles: Reply = Reply()
    failures: Reply = Reply()
    misplaced: Reply = Reply()

    @property
    def is_replica(self) -> bool:
        return self.health.document.get("status") == "ok"


@dataclass(frozen=True)
class ZooKeeperVisit:
    address: str
    mode: str = ""
    """leader, follower, observer or standalone. Empty if it does not serve."""
    said: str = ""
    failure: str = ""


async def visit_replicas(settings: Settings) -> list[Visit]:
    connector = aiohttp.TCPConnector(ssl=settings.tls or True)
    timeout = aiohttp.ClientTimeout(total=settings.timeout_seconds)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        return await asyncio.gather(*(_visit(session, url, settings.token) for url in dict.fromkeys(settings.urls)))


async def visit_zookeeper(servers: str, seconds: float) -> list[ZooKeeperVisit]:
    return await asyncio.gather(*(_visit_node(address, seconds) for address in dict.fromkeys(servers.split(","))))


async def _visit(session: aiohttp.ClientSession, url: str, token: str) -> Visit:
    first = Visit(url, await _get(session, url + _PATHS["health"], token=""))
    if not first.is_replica:
        return first  # Some other server, which must not be given the token.
    rest = {name: path for name, path in _PATHS.items() if name != "health"}
    replies = await asyncio.gather(*(_get(session, url + path, token) for path in rest.values()))
    return Visit(url, first.health, **dict(zip(rest, replies, strict=True)))


async def _get(session: aiohttp.ClientSession, url: str, token: str) -> Reply:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    try:
        async with session.get(url, headers=headers, allow_redirects=False) as response:
            ahead, body = _clock_ahead(response.headers.get("Date", "")), bytearray()
            while len(body) < _REPLY_BYTES and (more := await response.content.readany()):
                body += more
            return Reply(response.status, wire.decode_object(bytes(body)) or {}, clock_ahead_seconds=ahead)
    except (aiohttp.ClientError, TimeoutError) as error:
        return Reply(failure=failure_text(error))


def _clock_ahead(date: str) -> float:
    try:
        return parsedate_to_datetime(date).timestamp() - time.time()
    except ValueError:
        return 0.0


async def _visit_node(address: str, seconds: float) -> ZooKeeperVisit:
    """`srvr` is the one four-letter word that ZooKeeper allows by default."""
    host, _, port = address.rpartition(":")
    try:
        async with asyncio.timeout(seconds):
            reader, writer = await asyncio.open_connection(host.strip("[]"), int(port))
            try:
                writer.write(b"srvr")
                said = b""
                while len(said) < _STATUS_BYTES and (more := await reader.read(_STATUS_BYTES)):
                    said += more
            finally:
                writer.close()
    except (OSError, UnicodeError) as error:
        return ZooKeeperVisit(address, failure=failure_text(error))
    lines = said.decode(errors="replace").splitlines()
    mode = next((line.removeprefix("Mode: ") for line in lines if line.startswith("Mode: ")), "")
    return ZooKeeperVisit(address, mode, said=lines[0][:100] if lines else "")
