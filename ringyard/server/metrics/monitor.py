"""What a replica notices about itself by looking a few times a second: a late event loop, a new ring, its counts."""

import asyncio
import logging
from collections import deque

from aiohttp import web
from msgspec import Struct

from coordinator.replica import Replica
from ring.hashring import Ring
from ringyard.server.admission import Admission
from ringyard.server.metrics.history import History
from ringyard.server.metrics.logs import requests_log
from ringyard.server.metrics.tracing import trace_calls
from ringyard.server.metrics.waiters import Waiters

_TICK_SECONDS = 0.25
_CHANGES_KEPT = 10


class RingChange(Struct, frozen=True):
    at: float
    epoch: int
    joined: list[str]
    left: list[str]
    coordinator: str | None
    """Only if it is a new one."""


class Monitor:
    def __init__(self, replica: Replica, admission: Admission) -> None:
        self.context = replica.context
        self.admission = admission
        self.history = History(replica.context.meter)
        self.waiters = Waiters(replica)
        self.changes: deque[RingChange] = deque(maxlen=_CHANGES_KEPT)
        self.epochs_passed = 0
        self._ring = replica.context.membership.ring
        if requests_log.isEnabledFor(logging.INFO):
            trace_calls(replica.context)

    async def run(self) -> None:
        world = self.context.world
        while True:
            due = world.now() + _TICK_SECONDS
            await asyncio.sleep(_TICK_SECONDS)
            self.context.meter.time("loop_lag", world.now() - due)
            self.look()

    def look(self) -> None:
        now, before, ring = self.context.world.wall_time(), self._ring, self.context.membership.ring
        self.history.note(now)
        if ring is not before and before.epoch >= 0:
            self.epochs_passed += max(ring.epoch - before.epoch, 0)
            self.changes.append(_change(before, ring, now))
        self._ring = ring


def _change(before: Ring, after: Ring, now: float) -> RingChange:
    """A replica that came back under its old name has both left and joined."""
    joined = [name for name, member in after.members.items() if before.members.get(name) != member]
    left = [name for name, member in before.members.items() if after.members.get(name) != member]
    return RingChange(
        now, after.epoch, joined, left, after.coordinator if after.coordinator != before.coordinator else None
    )


MONITOR = web.AppKey("monitor", Monitor)
