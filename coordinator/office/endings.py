"""How a request ends by itself."""

import math

from coordinator.office.timers import Due, TimerRule
from scheduler.requests import EXPIRED, PENDING, PLACED, RequestRecord

KEPT_SECONDS = 3_600.0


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
