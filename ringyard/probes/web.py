"""One probe's calls over HTTP: bounded in size, and never redirected, so that a secret goes only where it was meant."""

from dataclasses import dataclass
from typing import Any, TypeVar

import aiohttp
import msgspec

from ringyard.probes.answers import ProbeFailed
from ringyard.probes.lookups import Resolver
from ringyard.probes.secrets import Credentials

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
class Reply:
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
class Caller:
    session: aiohttp.ClientSession
    credentials: Credentials
    seconds: float

    async def call(self, method: str, url: str, headers: dict[str, str], read: bool = True, **options: Any) -> Reply:
        async with self.session.request(method, url, headers=headers, allow_redirects=False, **options) as response:
            body = bytearray()
            while read and (chunk := await response.content.readany()):
                body += chunk
                if len(body) > REPLY_BYTES:
                    raise ProbeFailed(f"the answer is larger than the limit of {REPLY_BYTES // 2**20} MiB")
            return Reply(response.status, bytes(body))


def below(url: str, path: str) -> str:
    """The endpoint, whether `url` is the service's address or already the endpoint's."""
    return url.rstrip("/").removesuffix(path) + path
