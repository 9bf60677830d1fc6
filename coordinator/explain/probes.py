"""Dry runs within one call's time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager

import msgspec

from coordinator.explain.edits import Trial
from ring.world import World
from scheduler.errors import GroupConflict, NeverFits, NoRoom, OverQuota, Refusal, TooLarge, Undecided
from scheduler.requests import RequestRecord

DryRun = Callable[[Trial, float | None], Awaitable[RequestRecord]]
"""Takes the seconds for its search, or None for as many as a real request gets."""

_SHARE_OF_ONE_PROBE = 0.05


class Prober:
    def __init__(self, dry_run: DryRun, world: World, budget_seconds: float) -> None:
        self._dry_run = dry_run
        self._world = world
        self._deadline = world.now() + budget_seconds
        self._budget_seconds = budget_seconds
        self._known: dict[bytes, bool | None] = {}
        self._evicting: dict[bytes, int] = {}
        self._over_quota: set[bytes] = set()
        self.probes = 0
        self.cut_short = False
        """Whether more time might have changed an answer."""

    def has_time(self) -> bool:
        in_time = self._world.now() < self._deadline
        self.cut_short |= not in_time
        return in_time

    @contextmanager
    def using(self, share: float) -> Iterator[None]:
        """Allow only this share of the time that is left."""
        deadline, now = self._deadline, self._world.now()
        self._deadline = now + (deadline - now) * share
        try:
            yield
        finally:
            self._deadline = deadline

    async def answer(self, trial: Trial, seconds: float | None = None) -> RequestRecord | Refusal:
        try:
            if self.has_time():
                async with asyncio.timeout(self._deadline - self._world.now()):
                    self.probes += 1
                    return await self._dry_run(trial, seconds)
        except Refusal as refusal:
            self.cut_short |= isinstance(refusal, Undecided)
            return refusal
        except TimeoutError:
            self.cut_short = True
        return Undecided("the budget ran out before the search did")

    async def verdict(self, trial: Trial, share: float = _SHARE_OF_ONE_PROBE) -> bool | None:
        """True if it fits, False if that is disproven, None otherwise. It may search for this share of the budget."""
        key = msgspec.msgpack.encode(trial)
        if key in self._known:
            return self._known[key]
        try:
            answer = await self.answer(trial, self._budget_seconds * share)
        except (GroupConflict, TooLarge):
            return None
        if isinstance(answer, OverQuota):
            self._over_quota.add(key)
        if isinstance(answer, Refusal) and not isinstance(answer, NoRoom | NeverFits):
            return None
        if isinstance(answer, RequestRecord) and answer.evicts:
            self._evicting[key] = len(answer.evicts)
        self._known[key] = fits = isinstance(answer, RequestRecord)
        return fits

    def is_over_quota(self, trial: Trial) -> bool:
        """Whether a trial was seen to be refused for that."""
        return msgspec.msgpack.encode(trial) in self._over_quota

    def victims(self, trial: Trial) -> int:
        """How many requests a trial that was seen to fit would evict."""
        return self._evicting.get(msgspec.msgpack.encode(trial), 0)

    async def fits(self, trial: Trial) -> bool:
        return await self.verdict(trial) is True
