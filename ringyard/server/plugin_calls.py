"""Call plug-ins over HTTP. Whatever one does wrong ends as `PluginFailed`."""

import asyncio
import math
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import aiohttp
import msgspec

from coordinator.policy.plugins import PluginFailed, PluginQuestion
from coordinator.replica import Replica
from ringyard.server.views import spec_view
from scheduler.policy import documents

_PASS_SECONDS = 60.0
_ENCODER = msgspec.json.Encoder(decimal_format="number")


class _Reply(msgspec.Struct):
    hosts: list[str]


@dataclass
class _Pass:
    """The secret part of a `state_url`. It lets a plug-in read the state without a token, until soon after its call."""

    secret: str
    given_out_until: float
    open_calls: int = 0
    expires_at: float = math.inf


class PluginCalls:
    """The HTTP client for plug-ins."""

    def __init__(self, replica: Replica) -> None:
        self._context = replica.context
        self._passes: list[_Pass] = []
        # A connection that is used again may have been closed by the plug-in, and would fail a call for nothing.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        replica.chain.plugins.post, replica.chain.plugins.honours = self._post, self._honours

    async def run(self) -> None:
        """Until cancelled."""
        async with self._session:
            await asyncio.Event().wait()

    async def _post(self, url: str, question: PluginQuestion) -> list[str]:
        with self._pass() as secret:
            own_url = self._context.membership.ring.members.get(self._context.name)
            if own_url is None:
                raise PluginFailed("cannot be called while this replica is joining the ring")
            call = {
                "request": spec_view(question.spec),
                "member": question.member,
                "hosts": question.hosts,
                "state_url": f"{own_url.url}/v1/state/{secret}",
                "dry_run": question.dry_run,
            }
            try:
                return msgspec.json.decode(await self._exchange(url, _ENCODER.encode(call)), type=_Reply).hosts
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise PluginFailed(f'did not answer {{"hosts": [names]}}: {str(error)[:200]}') from None
            except aiohttp.ClientConnectorError as error:  # Its own text has the address, which is for admins.
                cause = os.strerror(error.errno) if type(error) is aiohttp.ClientConnectorError and error.errno else ""
                raise PluginFailed(f"cannot be reached: {cause or type(error).__name__}") from None
            except (aiohttp.ClientError, OSError, ValueError) as error:
                raise PluginFailed(f"broke off its answer: {type(error).__name__}") from None

    async def _exchange(self, url: str, body: bytes) -> bytearray:
        headers = {"Content-Type": "application/json"}
        async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
            if not 200 <= response.status < 300:
                raise PluginFailed(f"answered with the status {response.status}")
            answer, most_bytes = bytearray(), len(body) * 2 + documents.PLUGIN_ANSWER_BYTES
            async for chunk in response.content.iter_any():
                answer += chunk
                if len(answer) > most_bytes:
                    raise PluginFailed(f"answered with more than {most_bytes} bytes")
            return answer

    @contextmanager
    def _pass(self) -> Iterator[str]:
        now = self._context.world.now()
        if not self._passes or now > self._passes[-1].given_out_until:
            self._passes = [*self._good_passes(), _Pass(secrets.token_urlsafe(24), now + _PASS_SECONDS)]
        given = self._passes[-1]
        given.open_calls += 1
        try:
            yield given.secret
        finally:
            given.open_calls, given.expires_at = given.open_calls - 1, self._context.world.now() + _PASS_SECONDS

    def _good_passes(self) -> list[_Pass]:
        return [each for each in self._passes if each.open_calls or self._context.world.now() < each.expires_at]

    def _honours(self, secret: str) -> bool:
        shown = secret.encode(errors="replace")
        return any(secrets.compare_digest(each.secret.encode(), shown) for each in self._good_passes())
