"""Run a log of parallel jobs through the coordinator's own queue, on a virtual clock.

The machine is one host, each user a tenant, and a job's requested time its `duration`. The queue learns a job's true
run time only when the job ends.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from coordinator.queue.order import QueuePolicy
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.reservations import ReservationPolicy
from ring.errors import Fault
from ringyard.replay.swf import Job, Log
from scheduler.model.amounts import WHOLE, Amounts
from scheduler.model.booking import added
from scheduler.model.config import Config
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.requests import PENDING, Member, RequestRecord, RequestSpec, Route
from scheduler.placement.snapshot import Snapshot

ORDERS = {"fair": QueuePolicy(), "easy": QueuePolicy(starving_seconds=0.0, shortest_first=False)}
_CPU = "cpu"
_SHORTEST_RUN_SECONDS = 10.0
"""Bounded slowdown counts a shorter run as this long, or the shortest jobs would decide the mean alone."""


@dataclass(frozen=True)
class QueueSummary:
    processors: int
    jobs: int
    tenants: int
    seconds: float
    utilisation_percent: float
    mean_bounded_slowdown: float
    mean_wait_seconds: float
    median_wait_seconds: float
    p99_wait_seconds: float
    longest_wait_seconds: float
    mean_turnaround_seconds: float


class _Machine:
    """Tells the planner of every change, as the coordinator's leader state does."""

    def __init__(self, processors: int, queue_policy: QueuePolicy) -> None:
        # A log has one machine and one priority, so only the first reservation could bind anybody.
        reserving = (
            ReservationPolicy(1) if queue_policy.shortest_first else ReservationPolicy(1, overrun_penalty_seconds=0.0)
        )
        self._snapshot, self._planner, self._config = (
            Snapshot(),
            QueuePlanner(queue_policy, reserving=reserving),
            Config(),
        )
        self._snapshot.table.put(Host(HostRecord(HostSpec("machine", {_CPU: processors * WHOLE}), 0), Usage(), 0))
        self._used: dict[str, Amounts] = {}

    def submit(self, number: int, job: Job) -> None:
        members, duration = (Member({_CPU: job.processors * WHOLE}),), job.estimate_seconds or 0.0
        spec = RequestSpec(f"{number:010}", members, f"user{job.user}", wait=math.inf, duration=duration)
        record = RequestRecord(spec, spec.id, (), Route(), job.submitted_at, PENDING)
        self._planner.observe(spec.key, None, record, job.submitted_at)

    def release(self, record: RequestRecord, now: float) -> None:
        self._book(record, -1, now)
        self._planner.observe(record.spec.key, record, None, now)

    def start_what_may(self, now: float) -> Iterator[RequestRecord]:
        planner = self._planner
        due = planner.stirred or planner.overdue(now)
        while due:
            for start in planner.plan(self._snapshot, self._used, self._config, now).starts:
                placed = start.waiter.started(start.result.grants, now)
                self._book(placed, 1, now)
                planner.observe(placed.spec.key, start.waiter, placed, now)
                yield placed
            due = planner.stirred

    def _book(self, record: RequestRecord, sign: int, now: float) -> None:
        spec, (grant,), table = record.spec, record.grants, self._snapshot.table
        host = table.hosts[grant.host]
        table.put(Host(host.record, added(host.usage, spec.members[0], grant, sign, False), host.version))
        self._used[spec.tenant] = {_CPU: self._used.get(spec.tenant, {}).get(_CPU, 0) + sign * spec.demand[_CPU]}
        self._planner.past.note(spec.tenant, self._used[spec.tenant], now)


def start_times(log: Log, queue_policy: QueuePolicy, advance: Callable[[int], None] = lambda _: None) -> list[float]:
    """When each job starts. At one moment, jobs end before others arrive."""
    machine, arrivals = _Machine(log.processors, queue_policy), deque(enumerate(log.jobs))
    ends: list[tuple[float, int, RequestRecord]] = []
    starts: dict[int, float] = {}
    while arrivals or ends:
        now = min(arrivals[0][1].submitted_at if arrivals else math.inf, ends[0][0] if ends else math.inf)
        while ends and ends[0][0] <= now:
            machine.release(heapq.heappop(ends)[2], now)
        while arrivals and arrivals[0][1].submitted_at <= now:
            machine.submit(*arrivals.popleft())
        for record in machine.start_what_may(now):
            starts[number := int(record.spec.id)] = now
            heapq.heappush(ends, (now + log.jobs[number].run_seconds, number, record))
            advance(1)
    if len(starts) < len(log.jobs):
        raise Fault(f"the queue left {len(log.jobs) - len(starts):,} jobs waiting on an idle machine")
    return [starts[number] for number in range(len(log.jobs))]


def summarize(log: Log, starts: Sequence[float]) -> QueueSummary:
    submitted, runs, sizes = np.array([(job.submitted_at, job.run_seconds, job.processors) for job in log.jobs]).T
    waits = np.array(starts) - submitted
    seconds = float((submitted + waits + runs).max() - submitted.min())
    slowdowns = np.maximum((waits + runs) / np.maximum(runs, _SHORTEST_RUN_SECONDS), 1)
    figures = (
        100 * (runs * sizes).sum() / (seconds * log.processors),
        slowdowns.mean(),
        waits.mean(),
        *np.percentile(waits, [50, 99, 100]),
        (waits + runs).mean(),
    )
    tenants = len({job.user for job in log.jobs})
    return QueueSummary(log.processors, len(log.jobs), tenants, seconds, *(round(float(each), 2) for each in figures))
