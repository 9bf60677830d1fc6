"""Every waiter's expected start: the queue played forward in order, on the run times that were given. No I/O.

Waiters that share no host, pool or quota are played apart. Backfill is not foreseen, so a waiter may start sooner.
"""

import bisect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from operator import itemgetter

from coordinator.queue.forecast import first_start
from coordinator.queue.order import expected_end
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.reservations import forecast_quota
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model.amounts import Amounts
from scheduler.model.config import Config, tenant_in
from scheduler.model.requests import RequestRecord
from scheduler.placement.snapshot import Snapshot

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
            timeline = _Timeline(snapshot, list(ends), used, config, now)
            for _, equivalence_class, waiter in sorted(rivals.waiters, key=itemgetter(0)):
                if is_late() or (at := timeline.start(equivalence_class, waiter)) == math.inf:
                    break
                starts[waiter.spec.key] = at
    return starts


def _sets_of_rivals(
    planner: QueuePlanner, snapshot: Snapshot, in_order: Iterable[RequestRecord], config: Config
) -> list[_Rivals]:
    sets: list[_Rivals] = []
    for position, waiter in enumerate(in_order):
        spec, kind = waiter.spec, planner.room.equivalence_class_of(waiter.spec.key)
        if kind is None or kind.hopeless or not (kind.lacks_room or kind.lacks_quota):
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
        self._used = {tenant: dict(amounts) for tenant, amounts in used.items()}

    def start(self, equivalence_class: EquivalenceClass, waiter: RequestRecord) -> float:
        """Book it at the first time that it fits. Infinite if it waits for work that gave no run time."""
        spec, policy_result = waiter.spec, equivalence_class.policy_result
        if quota := tenant_in(self._config, spec.tenant).quota:
            own = (each for each in self._ends if each[1].spec.tenant == spec.tenant)
            if held := forecast_quota(spec, quota, self._used.get(spec.tenant, {}), own, {}):
                if held.reservation.starts_at == math.inf:
                    return math.inf
                self._advance(held.reservation.starts_at)
        found = first_start(self._snapshot, waiter, policy_result, self._ends[:_FIRST_ENDS], self._now, at_once=True)
        if found is None or (self._ends[_FIRST_ENDS:] and found.reservation.starts_at > self._ends[_FIRST_ENDS][0]):
            found = first_start(self._snapshot, waiter, policy_result, self._ends, self._now, at_once=True)
        if found is None or found.start is None:
            return math.inf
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
