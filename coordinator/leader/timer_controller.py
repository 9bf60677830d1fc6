"""The timer controller: ends requests whose lease, run time or wait has run out, and takes other timed steps."""

import asyncio
import contextlib
import math
from collections.abc import Sequence

from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.leader.timers import Due, TimerRule
from ring.errors import Fault
from scheduler.model.records import Rules
from scheduler.model.requests import EXPIRED, PENDING, PLACED, RequestRecord
from scheduler.plan.plan import Change, Plan

KEPT_SECONDS = 3_600.0
_MOST_ACTING = 200
_RETRY_SECONDS, _RETRY_FAILED_SECONDS = 0.1, 10.0


def _lease(record: RequestRecord) -> Due | None:
    stamp = record.uid, record.placed_at, record.renewals
    return Due(after=record.spec.ttl, stamp=stamp) if record.state == PLACED and record.spec.ttl else None


def _runtime(record: RequestRecord) -> Due | None:
    limit = record.spec.max_runtime
    return Due(limit, since=record.started_at) if record.state == PLACED and limit else None


def _wait(record: RequestRecord) -> Due | None:
    wait = record.spec.wait
    return Due(wait, since=record.submitted_at) if record.state == PENDING and wait < math.inf else None


def _kept(record: RequestRecord) -> Due | None:
    return Due(KEPT_SECONDS, since=record.ended_at) if record.ended_at else None


ENDINGS = (
    TimerRule(_lease, lambda record, now: record.ended(EXPIRED, "its lease was not renewed", now)),
    TimerRule(_runtime, lambda record, now: record.ended(EXPIRED, "it reached its max_runtime", now)),
    TimerRule(_wait, lambda record, now: record.ended(EXPIRED, "its wait ran out", now)),
    TimerRule(_kept, lambda _record, _now: None),
)


class TimerController:
    """Fires due timers. It acts only just after the leader has caught up, so that it misses no renewal."""

    def __init__(self, context: Context, leader: LeaderState, applier: Applier) -> None:
        self._context = context
        self._leader = leader
        self._applier = applier
        self._acting = 0
        self._due = asyncio.Queue[list[Change]]()
        leader.timers.rules += ENDINGS
        leader.on_caught_up.append(self._take_due)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as batches:  # One that waits for a silent owner must not hold up the next.
            while True:
                batches.create_task(self._act(await self._due.get()))

    def _take_due(self, _epoch: int, _rules: Rules) -> None:
        context, timers = self._context, self._leader.timers
        changes, now = [], context.world.wall_time()
        for key, rule in timers.take_due(_MOST_ACTING - self._acting):
            with context.controllers.isolating("timers", key):
                if cached := self._leader.requests.get(key):
                    changes.append(Change(key, cached.claim, cached.record, rule.change(cached.record, now)))
                continue
            timers.postpone(key, _RETRY_FAILED_SECONDS)
        if changes:
            self._acting += len(changes)
            self._due.put_nowait(changes)

    async def _act(self, changes: Sequence[Change]) -> None:
        context, leader = self._context, self._leader
        try:
            if any(await self._applier.apply_all(context.membership.ring, [Plan((each,)) for each in changes])):
                await asyncio.sleep(_RETRY_SECONDS)
            with contextlib.suppress(Fault):
                await leader.catch_up()
        finally:
            self._acting -= len(changes)
            for change in changes:
                leader.timers.again(change.key)
