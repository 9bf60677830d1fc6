"""A bridge's cache of the requests that concern its platform, and how it follows Ringyard."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from ringyard import ApiError, AsyncClient, Instance, Request, RingyardError
from ringyard.bridges.hosts import is_on
from ringyard.bridges.running import BridgeFailures

Key = tuple[str, str]
"""Tenant and id."""


class PlacedInstance(NamedTuple):
    request: Request
    instance: Instance


def key_of(request: Request) -> Key:
    return request.tenant, request.id


def seat_of(request: Request, instance: Instance) -> str:
    """Names one instance for good: an id can be used again, but a uid cannot."""
    return f"{request.uid}/{instance.member}/{instance.index}"


def section(request: Request, name: str) -> Mapping[str, Any]:
    """A part of the annotations, which anyone may have written in any form."""
    found = request.raw.get("annotations", {}).get(name)
    return found if isinstance(found, dict) else {}


class Ledger:
    """The requests that concern one platform: those that its bridge made, and any with an instance on its hosts."""

    def __init__(self, platform: str, kind: str) -> None:
        self.platform, self._kind = platform, kind
        self.requests: dict[Key, Request] = {}
        self.seats: dict[str, PlacedInstance] = {}
        self._replaced: dict[Key, list[Request]] = {}

    def made_here(self, request: Request) -> bool:
        return section(request, self._kind).get("platform") == self.platform

    def instances(self, request: Request) -> list[Instance]:
        return [instance for instance in request.instances if is_on(instance.host, self.platform)]

    def concerns(self, request: Request) -> bool:
        return self.made_here(request) or bool(self.instances(request))

    def put(self, key: Key, request: Request | None) -> None:
        new = request if request and self.concerns(request) else None
        old = self.requests.pop(key, None)
        if old:
            for instance in self.instances(old):
                del self.seats[seat_of(old, instance)]
        if new:
            self.requests[key] = new
            self.seats |= {seat_of(new, instance): PlacedInstance(new, instance) for instance in self.instances(new)}
        if old != new:
            self._replaced.setdefault(key, []).extend([old] if old else [])

    def replace_all(self, requests: Iterable[Request]) -> None:
        listed = {key_of(request): request for request in requests}
        for key in [*self.requests.keys() - listed.keys(), *listed]:
            self.put(key, listed.get(key))

    def take_changes(self) -> dict[Key, list[Request]]:
        """What changed since the last call, each with the versions that it had meanwhile."""
        changes, self._replaced = self._replaced, {}
        return changes


T = TypeVar("T")

_CALLS_AT_ONCE = 32
_DOUBTED = "<doubted>"


class LedgerFollower:
    """Keeps a `Ledger` in step with Ringyard. Events only say what to read again; `catch_up` alone changes it."""

    def __init__(
        self,
        client: AsyncClient,
        ledger: Ledger,
        trouble: BridgeFailures,
        wake: Callable[[], None],
        join: Callable[[], Awaitable[None]],
        is_awaited: Callable[[Key], bool] = lambda _: True,
    ) -> None:
        """`join` comes before each listing. `is_awaited` says whether an unknown request is worth a read."""
        self._client, self._ledger, self._trouble, self._wake = client, ledger, trouble, wake
        self._join, self._is_awaited = join, is_awaited
        self.opened = False
        """Listing before the stream is open could miss a change."""
        self._stale = True
        self._heard: dict[Key, list[str]] = {}
        self._expected: dict[Key, str] = {}

    async def listen(self) -> None:
        while True:
            try:
                async for event in self._client.events(kind="request"):
                    if event.kind == "stream":
                        self.opened = self._stale = True
                        self._trouble.passed("events")
                    else:
                        self._heard.setdefault((event.tenant or "", event.name or ""), []).append(event.action)
                    self._wake()
            except RingyardError as error:
                self.opened = False
                await asyncio.sleep(self._trouble.failed("events", error))

    def distrust(self) -> None:
        self._stale = True

    def doubt(self, key: Key) -> None:
        self._heard.setdefault(key, []).append(_DOUBTED)

    async def catch_up(self) -> bool:
        """Return whether everything was read anew."""
        heard, self._heard = self._heard, {}
        if self._stale:
            self._stale = False
            await self._join()
            self._expected.clear()
            concerns = self._ledger.concerns
            self._ledger.replace_all([request async for request in self._client.list_requests() if concerns(request)])
            return True
        await for_each(self._read, [key for key, actions in heard.items() if self._is_news(key, actions)])
        return False

    def submitted(self, request: Request) -> None:
        self._ledger.put(key_of(request), request)
        self._expected[key_of(request)] = request.state

    async def release(self, request: Request) -> None:
        await self._client.release(request)
        self._ledger.put(key_of(request), None)

    def _is_news(self, key: Key, actions: list[str]) -> bool:
        if actions == [self._expected.pop(key, None)]:
            return False
        if key in self._ledger.requests or _DOUBTED in actions:
            return True
        return actions[-1] != "released" and actions != ["pending"] and self._is_awaited(key)

    async def _read(self, key: Key) -> None:
        try:
            self._ledger.put(key, await self._client.get_request(key[1], tenant=key[0]))
        except ApiError as error:
            if error.code != "not_found":
                raise
            self._ledger.put(key, None)


async def for_each(act: Callable[[T], Awaitable[Any]], items: Iterable[T], at_once: int = _CALLS_AT_ONCE) -> None:
    """After a failure nothing more is begun, and it is raised once nothing is left running."""
    todo = list(items)[::-1]

    async def work() -> None:
        while todo:
            try:
                await act(todo.pop())
            except Exception:
                todo.clear()
                raise

    for outcome in await asyncio.gather(*(work() for _ in range(min(at_once, len(todo)))), return_exceptions=True):
        if outcome:
            raise outcome
