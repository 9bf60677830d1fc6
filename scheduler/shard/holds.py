"""Holds: hosts that their owner has lent to another replica for one transaction.

While a host is held its owner does not write it, and knows that its own copy may be about to go stale. Holds are
granted in order of arrival, live in memory only, and are void once the epoch changes.
"""

import asyncio
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field


@dataclass
class Hold:
    id: str
    hosts: frozenset[str]
    frees: bool
    """The holder may give room back, so a refusal must wait for the outcome."""
    seconds: float
    deadline: float
    granted: bool = False
    ended: asyncio.Event = field(default_factory=asyncio.Event)


class Blocked(Exception):
    """The work needs a held host, and is tried again when a hold ends."""


class Holds:
    def __init__(self, on_end: Callable[[], None]) -> None:
        self.by_id: dict[str, Hold] = {}
        self.held: set[str] = set()
        self._on_end = on_end

    def require_free(self, names: Iterable[str]) -> None:
        if self.held and not self.held.isdisjoint(names):
            raise Blocked

    def grant(self, hold: Hold, now: float) -> None:
        if hold.granted:
            return
        self.require_free(hold.hosts)
        for earlier in self.by_id.values():
            if earlier is hold:
                break
            if not earlier.hosts.isdisjoint(hold.hosts):
                raise Blocked
        hold.granted, hold.deadline = True, now + hold.seconds
        self.held |= hold.hosts

    def end(self, id: str) -> None:
        if hold := self.by_id.pop(id, None):
            if hold.granted:
                self.held -= hold.hosts
            hold.ended.set()
            self._on_end()

    async def wait_for_present(self, *, only_freeing: bool) -> None:
        """Wait until the holds that stand now have ended. Later ones commit after the caller's call began."""
        for hold in [hold for hold in self.by_id.values() if hold.granted and (hold.frees or not only_freeing)]:
            await hold.ended.wait()
