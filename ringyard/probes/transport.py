"""What all probes call through: name lookups, secrets and bounded HTTP.

Redirects are never followed, so a secret goes only where it was meant to.

Each name lookup has a thread of its own.

The event loop's resolver has a few threads for all. While DNS is down, probes would fill them with calls that cannot
be cancelled, and so hold up other probes, and the replica's dialling of its peers.
"""

import asyncio
import base64
import json
import math
import os
import socket
import threading
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp.abc import AbstractResolver, ResolveResult

from ringyard.inventory.text import to_text
from ringyard.local.confinement import Outside, file_within
from ringyard.probes.schema import Secret, Web
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

MOST_HOSTS = 20_000

Answer = float | dict[str, float]


class ProbeFailed(Exception):
    """Its text is shown as the probe's error."""


def number(value: object, what: str = "the value") -> float:
    """Services send numbers as text too: Prometheus and Zabbix always, ClickHouse those of 64 bits."""
    if (found := _finite(value)) is None:
        raise ProbeFailed(f"{what} is {'null' if value is None else 'not a finite number'}")
    return found


def answer_from(rows: Iterable[tuple[object, object]], host_from: str | None) -> Answer:
    """Each row is a host and a value. A host without a finite value has no reading, and the others keep theirs."""
    listed = list(rows)
    if not listed:
        raise ProbeFailed("the query found nothing")
    if host_from is None:
        if len(listed) > 1:
            raise ProbeFailed(f"the query found {len(listed)} values; make it find one, or give `host_from`")
        return number(listed[0][1])
    if len(listed) > MOST_HOSTS:
        raise ProbeFailed(f"the query found {len(listed)} values; the limit is {MOST_HOSTS}")
    by_host: dict[str, float | None] = {}
    for host, value in listed:
        if host in (None, ""):
            continue
        if str(host) in by_host:
            raise ProbeFailed(f"the query found several values for the host {shown(host)}; make it find one")
        by_host[str(host)] = _finite(value)
    if not by_host:
        raise ProbeFailed(f"nothing that the query found has a {shown(host_from)} to name its host")
    if not (values := {host: value for host, value in by_host.items() if value is not None}):
        raise ProbeFailed("no host's value is a finite number")
    return values


def _finite(value: object) -> float | None:
    try:
        found = float(value) if isinstance(value, str | int | float) else math.nan
    except (ValueError, OverflowError):
        return None
    return found if math.isfinite(found) else None


_Addresses = list[tuple[socket.AddressFamily, str]]

_under_way: dict[str, Future[_Addresses]] = {}


async def addresses_of(host: str) -> _Addresses:
    """Callers share a look-up that is under way, so a name that hangs ties up one thread."""
    if (lookup := _under_way.get(host)) is None:
        lookup = _under_way[host] = Future()
        lookup.set_running_or_notify_cancel()  # From here on, a caller who gives up cannot cancel it.
        threading.Thread(target=_look_up, args=(host, lookup), name="probe-lookup", daemon=True).start()
    return await asyncio.wrap_future(lookup)


def _look_up(host: str, lookup: Future[_Addresses]) -> None:
    try:
        try:
            found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        finally:
            _under_way.pop(host, None)
    except (OSError, UnicodeError) as error:
        lookup.set_exception(error)
    else:
        lookup.set_result([(family, str(address[0])) for family, _, _, _, address in found])


class Resolver(AbstractResolver):
    async def resolve(self, host: str, port: int = 0, family: int = socket.AF_INET) -> list[ResolveResult]:
        return [
            ResolveResult(hostname=host, host=address, port=port, family=each, proto=0, flags=socket.AI_NUMERICHOST)
            for each, address in await addresses_of(host)
        ]

    async def close(self) -> None:
        pass


_SECRET_BYTES = 8192
_HIDDEN = "[secret]"


@dataclass(frozen=True, repr=False)
class ProbeCredentials:
    token: str | None = None
    user: str | None = None
    password: str | None = None

    def headers(self, token_scheme: str = "Bearer") -> dict[str, str]:
        if self.token:
            return {"Authorization": f"{token_scheme} {self.token}"}
        return {"Authorization": f"Basic {self._basic}"} if self.user else {}

    def hide(self, text: str) -> str:
        """A service's error may repeat what it was sent."""
        forms = [self._basic] if self.password else []
        for secret in filter(None, (self.token, self.password)):
            forms += [secret, json.dumps(secret)[1:-1], repr(secret)[1:-1], quote(secret, safe="")]
        for form in sorted(forms, key=len, reverse=True):
            text = text.replace(form, _HIDDEN)
        return text

    @property
    def _basic(self) -> str:
        return base64.b64encode(f"{self.user}:{self.password or ''}".encode()).decode()


@dataclass(frozen=True)
class Secrets:
    """Looks secrets up, only where the operator allowed it, and redacts them from all that is shown."""

    folder: Path | None = None
    variables: tuple[str, ...] = ()

    def credentials(self, source: Web) -> ProbeCredentials:
        """Read anew each time, so that a secret can be rotated."""
        token, password = (
            self._read(each) if isinstance(each, Secret) else None for each in (source.token, source.password)
        )
        return ProbeCredentials(token, source.user, password)

    def _read(self, secret: Secret) -> str:
        text = (self._from_file(secret.file) if secret.file else self._from_variable(secret.env or "")).strip()
        if not text or not text.isprintable():
            raise ProbeFailed(f"the secret {secret.file or secret.env} must be one line of text, and not empty")
        return text

    def _from_variable(self, name: str) -> str:
        if name not in self.variables:
            raise ProbeFailed(f"the variable {name} is not allowed; start the replicas with --secret-env {name}")
        if name not in os.environ:
            raise ProbeFailed(f"the variable {name} is not set")
        return os.environ[name]

    def _from_file(self, name: str) -> str:
        if self.folder is None:
            raise ProbeFailed(f"the secret {name} is a file; start the replicas with --secrets-dir")
        try:
            with file_within(self.folder, name).open("rb") as file:
                data = file.read(_SECRET_BYTES + 1)
        except Outside as error:
            raise ProbeFailed(f"the secret {name} {error} --secrets-dir") from None
        except OSError as error:
            raise ProbeFailed(f"the secret {name} cannot be read: {error.strerror}") from None
        if len(data) > _SECRET_BYTES:
            raise ProbeFailed(f"the secret {name} is larger than the limit of {_SECRET_BYTES} bytes")
        try:
            return to_text(data, name)[0]
        except Invalid:
            raise ProbeFailed(f"the secret {name} is not text in UTF-8") from None


T = TypeVar("T")

REPLY_BYTES = 4 * 2**20


def open_session() -> aiohttp.ClientSession:
    """Nothing is kept between runs: an open connection or a cached address would hide the fault that is looked for."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True, use_dns_cache=False, resolver=Resolver()),
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(),
        headers={"User-Agent": "ringyard-probe"},
    )


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: bytes

    def parsed(self, kind: type[T], service: str) -> T:
        """For a service that explains its refusals in JSON of the same shape, or else in plain text."""
        try:
            return msgspec.json.decode(self.body, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if self.status == 200:
                raise ProbeFailed(f"the answer is not what {service} sends; check `url` and the query") from None
            text = self.body.decode(errors="replace").strip()
            raise ProbeFailed(
                f"{service} answered {self.status}" + (f": {text}" if text and text[0] != "<" else "")
            ) from None


@dataclass(frozen=True)
class HttpCaller:
    session: aiohttp.ClientSession
    credentials: ProbeCredentials
    seconds: float

    async def call(
        self, method: str, url: str, headers: dict[str, str], read: bool = True, **options: Any
    ) -> HttpReply:
        async with self.session.request(method, url, headers=headers, allow_redirects=False, **options) as response:
            body = bytearray()
            while read and (chunk := await response.content.readany()):
                body += chunk
                if len(body) > REPLY_BYTES:
                    raise ProbeFailed(f"the answer is larger than the limit of {REPLY_BYTES // 2**20} MiB")
            return HttpReply(response.status, bytes(body))


def below(url: str, path: str) -> str:
    """The endpoint, whether `url` is the service's address or already the endpoint's."""
    return url.rstrip("/").removesuffix(path) + path
