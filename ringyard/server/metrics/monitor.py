"""A replica's monitor of itself and of the queue, with the last hour of its counts.

Counts are kept in steps of wall time, so that those of several replicas can be added.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Iterable
from typing import Any

import numpy as np
from aiohttp import web
from msgspec import Struct
from numpy.typing import NDArray

from coordinator.replica import Replica
from ring.hashring import Ring
from ring.meter import BOUNDS_SECONDS, Meter, Timing
from ringyard.server.admission import Admission
from ringyard.server.metrics.logs import log_step, requests_log, trace_calls
from scheduler.model.requests import PENDING, PLACED, RequestRecord

Rows = NDArray[np.int64]

STEP_SECONDS = 5
STEPS = 3600 // STEP_SECONDS
_RATES = {"placed": "placement", "refused": "refusal", "kicks": "kick", "escalations": "escalation"}
_COLUMNS = len(_RATES) + len(BOUNDS_SECONDS) + 1
_MOST_POINTS = 180
_MINUTE_SECONDS = 60
_EDGES = np.array((0, *BOUNDS_SECONDS, BOUNDS_SECONDS[-1]))


def step_at(wall_time: float) -> int:
    return int(wall_time // STEP_SECONDS)


class CountHistory:
    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._steps = np.full(STEPS + 1, -1)
        self._rows = np.zeros((STEPS + 1, _COLUMNS), np.int64)
        self._seen = self._totals()

    def note(self, wall_time: float) -> None:
        """Book what was counted since the last call."""
        step, totals = step_at(wall_time), self._totals()
        slot = step % len(self._steps)
        if self._steps[slot] != step:
            self._steps[slot], self._rows[slot] = step, 0
        self._rows[slot] += totals - self._seen
        self._seen = totals

    def packed(self, first: int, count: int) -> bytes:
        steps = np.arange(first, first + count)
        slots = steps % len(self._steps)
        return bytes((self._rows[slots] * (self._steps[slots] == steps)[:, None]).astype("<u4").tobytes())

    def _totals(self) -> Rows:
        return np.array([*map(self._meter.total, _RATES.values()), *self._meter.timings["submit"].counts])


def series(first: int, count: int, packed: Iterable[bytes]) -> dict[str, Any]:
    """Rates and percentiles over time, and over the last minute. Another release's columns are left out."""
    rows = np.zeros((count, _COLUMNS), np.int64)
    for each in packed:
        if len(each) == 4 * rows.size:
            rows += np.frombuffer(each, "<u4").reshape(rows.shape)
    width = -(-count // _MOST_POINTS)
    points = rows[count % width :].reshape(-1, width, _COLUMNS).sum(axis=1)
    last_minute = rows[-_MINUTE_SECONDS // STEP_SECONDS :].sum(axis=0, keepdims=True)
    return {
        "times": [step * STEP_SECONDS for step in range(first + count % width + width, first + count + 1, width)],
        **_figures(points, width * STEP_SECONDS),
        "last_minute": {name: values[0] for name, values in _figures(last_minute, _MINUTE_SECONDS).items()},
    }


def _figures(rows: Rows, seconds: int) -> dict[str, list[float | None]]:
    rates = {name: (rows[:, column] / seconds).round(3).tolist() for column, name in enumerate(_RATES)}
    buckets = rows[:, len(_RATES) :]
    return rates | {"p50": _quantiles(buckets, 0.5), "p99": _quantiles(buckets, 0.99)}


def _quantiles(buckets: Rows, share: float) -> list[float | None]:
    """Interpolated within the bucket, as Prometheus does."""
    so_far, rows = buckets.cumsum(axis=1), np.arange(len(buckets))
    rank = so_far[:, -1] * share
    at = (so_far >= rank[:, None]).argmax(axis=1)
    above = (so_far[rows, at] - rank) / np.maximum(buckets[rows, at], 1)
    seconds = (_EDGES[at + 1] - above * np.diff(_EDGES)[at]).round(6)
    return [value if any_calls else None for value, any_calls in zip(seconds.tolist(), rank > 0, strict=True)]


_WAIT_BOUNDS_SECONDS = (0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 4 * 3600.0, 24 * 3600.0)


class QueueSize(Struct, frozen=True):
    depth: int
    oldest_seconds: float


class QueueMetrics:
    """The queue's depth and age, and the outcomes of stored requests, from the leader's request cache."""

    def __init__(self, replica: Replica) -> None:
        self.waits = Timing(_WAIT_BOUNDS_SECONDS)
        self._context = replica.context
        self._leader = replica.leader
        self._submitted_at: dict[str, float] = {}
        replica.leader.requests.observers.append(self._observe)

    def size(self) -> QueueSize | None:
        """None where it is not known: on any replica but the coordinator, and there while the request cache loads."""
        context = self._context
        if not context.coordinates or (context.shard.slice.rules.needs_leader and not self._leader.open):
            return None
        now = context.world.wall_time()
        return QueueSize(len(self._submitted_at), max(now - min(self._submitted_at.values(), default=now), 0.0))

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        if new and new.state == PENDING:
            self._submitted_at[key] = new.submitted_at
        else:
            self._submitted_at.pop(key, None)
        if not (old and new and old.uid == new.uid and old.state != new.state):
            return
        if new.state == PLACED:
            self._context.meter.count("placement", "queue")
            self.waits.add(new.started_at - new.submitted_at)
        elif new.state == PENDING:
            self._context.meter.count("requeued")
        else:
            self._context.meter.count("ending", new.state)
        if requests_log.isEnabledFor(logging.INFO):
            log_step(self._context.name, "change", key, new.state, uid=new.uid, cause=new.cause)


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
    """Samples a replica a few times a second, for a late event loop, a new ring, and its counts."""

    def __init__(self, replica: Replica, admission: Admission) -> None:
        self.context = replica.context
        self.admission = admission
        self.replica = replica
        self.history = CountHistory(replica.context.meter)
        self.waiters = QueueMetrics(replica)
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
