"""The queue's depth and age, and what becomes of stored requests, as the coordinator's roster tells it."""

import logging

from msgspec import Struct

from coordinator.replica import Replica
from ring.meter import Timing
from ringyard.server.metrics.logs import log_step, requests_log
from scheduler.requests import PENDING, PLACED, RequestRecord

_WAIT_BOUNDS_SECONDS = (0.1, 1.0, 10.0, 60.0, 300.0, 900.0, 3600.0, 4 * 3600.0, 24 * 3600.0)


class QueueSize(Struct, frozen=True):
    depth: int
    oldest_seconds: float


class Waiters:
    def __init__(self, replica: Replica) -> None:
        self.waits = Timing(_WAIT_BOUNDS_SECONDS)
        self._context = replica.context
        self._office = replica.office
        self._submitted_at: dict[str, float] = {}
        replica.office.roster.observers.append(self._observe)

    def size(self) -> QueueSize | None:
        """None where it is not known: on any replica but the coordinator, and there while the roster loads."""
        context = self._context
        if not context.coordinates or (context.shard.slice.rules.attended and not self._office.open):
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
