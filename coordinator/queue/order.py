"""The queue policy: the order of starts and of backfill, and the running work that it depends on.

Starts go by priority, then the starving by age, then the tenant with the least dominant share, and its oldest. Backfill
goes by priority, the shortest, the starving, the tenant with the least share, and the oldest.
"""

import heapq
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from coordinator.queue.preemptible import Preemptible
from coordinator.queue.shares import Shares
from coordinator.queue.waiters import EquivalenceClass, WaitingRoom
from scheduler.model.requests import PLACED, PREEMPTED, RequestRecord, RequestSpec

STARVING_SECONDS = 24 * 3600.0

Rank = tuple[float | tuple[float, ...], ...]


@dataclass(frozen=True)
class QueuePolicy:
    starving_seconds: float = STARVING_SECONDS
    shortest_first: bool = True
    """With this off, and everybody starving, it is plain EASY backfill."""


class StartOrder:
    """The order, worked out only as far as it is read. A tenant's share is read again after each of its turns."""

    def __init__(
        self,
        room: WaitingRoom,
        shares: Shares,
        estimate: Callable[[RequestSpec], float],
        starving_before: float,
        counts: Callable[[EquivalenceClass], object] = bool,
        callers: Iterable[EquivalenceClass] = (),
    ) -> None:
        """`callers` will not wait, and come after all waiters of their priority."""
        self._shares = shares
        self._estimate = estimate
        self._starving_before = starving_before
        self._serial = itertools.count()
        self._unread = {tenant: filter(counts, classes) for tenant, classes in room.by_age.items()}
        self._by_tenant: dict[str, list[tuple[int, float, int, int, EquivalenceClass]]] = {}
        for tenant in self._unread:
            self._read_on(tenant)
        for eq_class in callers:
            self._enter(eq_class, 0)
        self._dropped: EquivalenceClass | None = None

    def __iter__(self) -> Iterator[tuple[EquivalenceClass, RequestRecord]]:
        tenants = [(self._rank(tenant), tenant) for tenant in self._by_tenant]
        heapq.heapify(tenants)
        while tenants:
            rank, tenant = heapq.heappop(tenants)
            if self._shares.has_relatives(tenant) and (now := self._rank(tenant)) > rank:  # A sibling has had a turn.
                heapq.heappush(tenants, (now, tenant))
                continue
            own = self._by_tenant[tenant]
            *_, index, eq_class = heapq.heappop(own)
            yield eq_class, eq_class.waiters[index]
            if index == 0 and eq_class.patient:
                self._read_on(tenant)
            if eq_class is not self._dropped and index + 1 < len(eq_class.waiters):
                self._enter(eq_class, index + 1)
            if own:
                heapq.heappush(tenants, (self._rank(tenant), tenant))

    def drop(self, eq_class: EquivalenceClass) -> None:
        """Leave out the rest of the equivalence class that was read last."""
        self._dropped = eq_class

    def _read_on(self, tenant: str) -> None:
        if eq_class := next(self._unread[tenant], None):
            self._enter(eq_class, 0)

    def _enter(self, eq_class: EquivalenceClass, index: int) -> None:
        since = eq_class.waiters[index].submitted_at if eq_class.patient else math.inf
        place = -eq_class.spec.priority, since, next(self._serial), index, eq_class
        heapq.heappush(self._by_tenant.setdefault(eq_class.spec.tenant, []), place)

    def _rank(self, tenant: str) -> Rank:
        priority, since, _, _, eq_class = self._by_tenant[tenant][0]
        urgency = not self._shares.is_guaranteed(eq_class.spec), priority
        if not eq_class.patient:
            return urgency, 2
        if since <= self._starving_before or len(self._by_tenant) == 1:
            return urgency, 0, since
        size = self._shares.dominant(eq_class.spec.demand)
        return urgency, 1, self._shares.of(tenant), size and size * self._estimate(eq_class.spec), size, since


_RUNS_KEPT = 2  # Tsafrir, Etsion and Feitelson found a user's last two runs to predict as well as a longer history.
_TENANTS_KEPT = 10_000
_SHORTEST_RUN_SECONDS = 0.001  # Dividing by less can overflow.
_KNOWN_AFTER_SECONDS = 3_600.0  # A newcomer's first runs are trials, and say little of its work.


class RunningWork:
    """What the queue knows of placed requests: when they end, and how long a tenant's work runs."""

    def __init__(self) -> None:
        self.ending: dict[str, RequestRecord] = {}
        self.preemptible = Preemptible()
        self._runs: dict[str, tuple[float, deque[float]]] = {}
        """By tenant: when the first began, and how long the last ones took."""
        self._typical: dict[str, float] = {}

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None, now: float) -> None:
        if old and old.state == PLACED:
            self.ending.pop(key, None)
            self.preemptible.remove(key)
            if new is None or (new.ended_at and new.state != PREEMPTED):
                self._note_run(old.spec.tenant, old.started_at, now)
        if new and new.state == PLACED:
            if new.spec.duration or new.spec.max_runtime:
                self.ending[key] = new
            if new.spec.preemptible:
                self.preemptible.add(new)

    def estimate(self, spec: RequestSpec) -> float:
        """It only orders waiters. Whether one could delay a reservation is judged by what it declared."""
        return min(spec.longest_run, self._typical.get(spec.tenant, math.inf))

    def _note_run(self, tenant: str, start: float, end: float) -> None:
        if tenant not in self._runs and len(self._runs) == _TENANTS_KEPT:
            del self._runs[oldest := next(iter(self._runs))]
            self._typical.pop(oldest, None)
        first, runs = self._runs.setdefault(tenant, (start, deque(maxlen=_RUNS_KEPT)))
        runs.append(max(end - start, 0.0))
        if end - first >= _KNOWN_AFTER_SECONDS:
            self._typical[tenant] = sum(runs) / len(runs)


def expected_end(record: RequestRecord, now: float) -> float:
    """Work that outlasts its duration is given twice as long, and twice again."""
    spec, start = record.spec, record.started_at
    run = spec.longest_run
    if start + run < now and run != spec.max_runtime:
        run = max(run, _SHORTEST_RUN_SECONDS)
        run *= 2 ** math.ceil(math.log2((now - start) / run))
    return start + min(run, spec.max_runtime or math.inf)


def backfill_rank(
    queue_policy: QueuePolicy,
    shares: Shares,
    running: RunningWork,
    now: float,
    eq_class: EquivalenceClass,
    waiter: RequestRecord,
) -> Rank:
    spec, since = eq_class.spec, waiter.submitted_at
    if not queue_policy.shortest_first:
        return -spec.priority, since
    expected = running.estimate(spec) if eq_class.longest_run < math.inf else math.inf
    if since <= now - queue_policy.starving_seconds:
        return -spec.priority, expected, eq_class.longest_run, 0, since
    return (
        -spec.priority,
        expected,
        eq_class.longest_run,
        1 if eq_class.patient else 2,
        shares.of(spec.tenant),
        since,
    )


class RankedMerge:
    """Equivalence classes by a rank that may grow meanwhile.

    Sources are read only as far as needed, and each must be in order.
    """

    def __init__(self, rank: Callable[[EquivalenceClass], Rank], sources: Iterable[Iterator[EquivalenceClass]]) -> None:
        self._rank = rank
        self._serial = itertools.count()
        self._heap: list[tuple[Rank, int, EquivalenceClass, Iterator[EquivalenceClass] | None]] = []
        self._reading = True
        for source in sources:
            self._read_on(source)

    def __iter__(self) -> Iterator[EquivalenceClass]:
        while self._heap:
            rank, serial, eq_class, source = heapq.heappop(self._heap)
            if (now := self._rank(eq_class)) > rank:
                heapq.heappush(self._heap, (now, serial, eq_class, source))
                continue
            yield eq_class
            if source and self._reading:
                self._read_on(source)

    def add(self, eq_class: EquivalenceClass, source: Iterator[EquivalenceClass] | None = None) -> None:
        heapq.heappush(self._heap, (self._rank(eq_class), next(self._serial), eq_class, source))

    def close_sources(self) -> None:
        self._reading = False

    def _read_on(self, source: Iterator[EquivalenceClass]) -> None:
        if eq_class := next(source, None):
            self.add(eq_class, source)
