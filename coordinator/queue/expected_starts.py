"""Every waiter's expected start: the queue played forward in order, on the run times that were given. No I/O.

Waiters that share no host, pool or quota are played apart. Backfill is not foreseen, so a waiter may start sooner.
One that has to wait for the end of a window holds up nobody until then.
"""

import bisect
import heapq
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import NamedTuple

from coordinator.queue.forecast import first_start, usable_hosts
from coordinator.queue.order import expected_end
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.reservations import forecast_quota
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model.amounts import Amounts
from scheduler.model.calendar import Occurrence
from scheduler.model.config import Config, tenant_in
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import HostTable

_FIRST_ENDS = 16  # Most waiters need no more, and a forecast's cost grows with the ends that it is given.


@dataclass
class _Rivals:
    """Waiters that compete, directly or through others."""

    hosts: int
    shared: set[tuple[str, str]]
    """The pools and quotas that they draw on."""
    waiters: list[tuple[int, EquivalenceClass, RequestRecord]] = field(default_factory=list)


def expected_starts(
    planner: QueuePlanner,
    snapshot: Snapshot,
    in_order: Iterable[RequestRecord],
    used: Mapping[str, Amounts],
    config: Config,
    now: float,
    is_late: Callable[[], bool] = bool,
) -> dict[str, float]:
    """By key, for the waiters whose start is known, as far as it gets before it `is_late`."""
    starts: dict[str, float] = {}
    ends = sorted(((expected_end(each, now), each) for each in planner.running.ending.values()), key=itemgetter(0))
    for rivals in sorted(_sets_of_rivals(planner, snapshot, in_order, config), key=lambda each: len(each.waiters)):
        with snapshot.trial():
            starts |= _Timeline(snapshot, list(ends), used, config, now).play(rivals, is_late)
    return starts


def _sets_of_rivals(
    planner: QueuePlanner, snapshot: Snapshot, in_order: Iterable[RequestRecord], config: Config
) -> list[_Rivals]:
    sets: list[_Rivals] = []
    for position, waiter in enumerate(in_order):
        spec, kind = waiter.spec, planner.room.equivalence_class_of(waiter.spec.key)
        if kind is None or not (kind.lacks_room or kind.lacks_quota):
            continue
        if kind.hopeless and not _windows_in_the_way(snapshot.table, spec):
            continue
        shared = {("pool", name) for name in snapshot.pools_for(spec)}
        shared |= {("quota", spec.tenant)} if tenant_in(config, spec.tenant).quota else set()
        new = _Rivals(planner.usable.of(snapshot.table, kind), shared, [(position, kind, waiter)])
        for other in [each for each in sets if each.hosts & new.hosts or not each.shared.isdisjoint(new.shared)]:
            sets.remove(other)
            other.waiters += new.waiters
            new = _Rivals(new.hosts | other.hosts, new.shared | other.shared, other.waiters)
        sets.append(new)
    return sets


def _windows_in_the_way(table: HostTable, spec: RequestSpec, time: float | None = None) -> list[Occurrence]:
    calendar = table.calendar if time is None or table.calendar is None else table.calendar.at(time)
    closed = list(calendar.closed_to(spec)) if calendar else []
    usable = usable_hosts(table, spec) if closed else table.ready
    return [each for each in closed if (usable & table.labels.matching(each.window.selector)).any()]


class _ShutOut(NamedTuple):
    """A waiter that the calendar keeps out."""

    until: float


class _Timeline:
    """The snapshot as time passes, work ends and waiters start."""

    def __init__(
        self,
        snapshot: Snapshot,
        ends: list[tuple[float, RequestRecord]],
        used: Mapping[str, Amounts],
        config: Config,
        now: float,
    ) -> None:
        self._snapshot, self._ends, self._config, self._now = snapshot, ends, config, now
        self._began = now
        self._used = {tenant: dict(amounts) for tenant, amounts in used.items()}

    def play(self, rivals: _Rivals, is_late: Callable[[], bool]) -> dict[str, float]:
        starts, last_known = {}, math.inf
        turns = sorted((self._now, position, kind, waiter) for position, kind, waiter in rivals.waiters)
        while turns and not is_late():
            not_before, position, kind, waiter = heapq.heappop(turns)
            if position > last_known:
                continue
            waited = not_before > self._began
            if not_before > self._now:
                self._advance(not_before)
            at = self._start(kind, waiter, may_step_aside=not waited)
            if not isinstance(at, _ShutOut):
                if at == math.inf:
                    last_known = position
                else:
                    starts[waiter.spec.key] = at
            elif at.until < math.inf:
                heapq.heappush(turns, (at.until, position, kind, waiter))
        return starts

    def _start(self, eq_class: EquivalenceClass, waiter: RequestRecord, *, may_step_aside: bool) -> float | _ShutOut:
        """Book it at the first time that it fits. Infinite if it waits for work that gave no run time."""
        spec, policy_result = waiter.spec, eq_class.policy_result
        if quota := tenant_in(self._config, spec.tenant).quota:
            own = (each for each in self._ends if each[1].spec.tenant == spec.tenant)
            if held := forecast_quota(spec, quota, self._used.get(spec.tenant, {}), own, {}):
                if held.reservation.starts_at == math.inf:
                    return math.inf
                self._advance(held.reservation.starts_at)
        found = first_start(self._snapshot, waiter, policy_result, self._ends[:_FIRST_ENDS], self._now, at_once=True)
        if found is None or (self._ends[_FIRST_ENDS:] and found.reservation.starts_at > self._ends[_FIRST_ENDS][0]):
            found = first_start(self._snapshot, waiter, policy_result, self._ends, self._now, at_once=True)
        windows = _windows_in_the_way(self._snapshot.table, spec, self._now)
        if found is None or found.start is None:
            return _ShutOut(math.inf) if windows else math.inf
        if may_step_aside and any(each.end <= found.reservation.starts_at for each in windows):
            return _ShutOut(found.reservation.starts_at)
        self._advance(found.reservation.starts_at)
        self._book(found.start, 1)
        if spec.longest_run < math.inf:
            bisect.insort(self._ends, (self._now + spec.longest_run, found.start), key=itemgetter(0))
        return self._now

    def _advance(self, time: float) -> None:
        self._now, ended = time, bisect.bisect_right(self._ends, time, key=itemgetter(0))
        for _, record in self._ends[:ended]:
            self._book(record, -1)
        del self._ends[:ended]

    def _book(self, record: RequestRecord, sign: int) -> None:
        self._snapshot.book(record.spec, record.debits, sign)
        used = self._used.setdefault(record.spec.tenant, {})
        for resource, amount in record.spec.demand.items():
            used[resource] = used.get(resource, 0) + sign * amount
