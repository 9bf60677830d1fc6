"""The owner's side of a hold: grant it, and take the hosts back if the holder never reports."""

import asyncio
import contextlib
from functools import partial

from msgspec import Struct

from ring.errors import Fault, RingMoved, Unreachable
from ring.tasks import Tasks, gather_all, wait_at_most
from ring.world import World
from scheduler.model.hosts import Host
from scheduler.model.records import Entry
from scheduler.shard.draft import Draft
from scheduler.shard.holds import Hold
from scheduler.shard.shard import Shard

_WAIT_SECONDS = 30.0
_RETRY_SECONDS = 0.2
_CHECK_SECONDS = 1.0


class HoldRequest(Struct, frozen=True):
    epoch: int
    id: str
    hosts: list[str]
    frees: bool
    seconds: float


class Lender:
    def __init__(self, shard: Shard, world: World, tasks: Tasks) -> None:
        self._shard = shard
        self._holds = shard.slice.holds
        self._world = world
        self._tasks = tasks

    async def hold(self, request: HoldRequest) -> list[Host]:
        """Wait for the hosts, and return those that exist at their current versions."""
        ring = self._shard.slice.ring
        if ring is None or ring.epoch != request.epoch:
            raise RingMoved(f"ring {request.epoch} is no longer current")
        deadline = self._world.now() + _WAIT_SECONDS
        hold = Hold(request.id, frozenset(request.hosts), request.frees, request.seconds, deadline)
        granted = self._shard.submit(partial(self._grant, hold, request.hosts), request.epoch, fenced=False)
        self._holds.by_id[hold.id] = hold
        self._tasks.start(self._watch(hold, request.epoch))
        try:
            return await granted
        except BaseException:
            if not hold.granted:  # Else it would keep its place in the line, should the holder's report be lost.
                self._holds.end(hold.id)
            raise

    def _grant(self, hold: Hold, names: list[str], draft: Draft) -> list[Host]:
        if hold.ended.is_set():
            raise Unreachable("the hold ended before it was granted")
        self._holds.grant(hold, self._world.now())
        return [draft.table.hosts[name] for name in names if name in draft.table.hosts]

    async def _watch(self, hold: Hold, epoch: int) -> None:
        while not hold.ended.is_set() and self._world.now() < hold.deadline:
            await wait_at_most(hold.ended, _CHECK_SECONDS)
        while hold.granted and not hold.ended.is_set():
            with contextlib.suppress(Fault):
                await gather_all(self._shard.submit(partial(_touch, hold, name), epoch) for name in sorted(hold.hosts))
                break
            await asyncio.sleep(_RETRY_SECONDS)
        self._holds.end(hold.id)


def _touch(hold: Hold, name: str, draft: Draft) -> None:
    """Raise the host's version. Then the holder's write can no longer land; if it has, the conflict reveals it."""
    if not hold.ended.is_set() and (host := draft.table.hosts.get(name)) and not host.record.unreadable:
        draft.stage([], Entry(), {name: host})
