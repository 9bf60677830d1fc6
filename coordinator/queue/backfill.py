"""The order of backfill: priority, the shortest, the starving, the tenant with the least share, and the oldest."""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator

from coordinator.queue.cohorts import Cohort
from coordinator.queue.order import Discipline, Rank, Shares
from coordinator.queue.running import Running
from scheduler.requests import RequestRecord


def backfill_rank(
    discipline: Discipline, shares: Shares, running: Running, now: float, cohort: Cohort, waiter: RequestRecord
) -> Rank:
    spec, since = cohort.spec, waiter.submitted_at
    if not discipline.shortest_first:
        return -spec.priority, since
    expected = running.estimate(spec) if cohort.longest_run < math.inf else math.inf
    if since <= now - discipline.starving_seconds:
        return -spec.priority, expected, cohort.longest_run, 0, since
    return -spec.priority, expected, cohort.longest_run, 1 if cohort.patient else 2, shares.of(spec.tenant), since


class Merge:
    """Cohorts by a rank that may grow meanwhile. Sources are read only as far as needed, and each must be in order."""

    def __init__(self, rank: Callable[[Cohort], Rank], sources: Iterable[Iterator[Cohort]]) -> None:
        self._rank = rank
        self._serial = itertools.count()
        self._heap: list[tuple[Rank, int, Cohort, Iterator[Cohort] | None]] = []
        self._reading = True
        for source in sources:
            self._read_on(source)

    def __iter__(self) -> Iterator[Cohort]:
        while self._heap:
            rank, serial, cohort, source = heapq.heappop(self._heap)
            if (now := self._rank(cohort)) > rank:
                heapq.heappush(self._heap, (now, serial, cohort, source))
                continue
            yield cohort
            if source and self._reading:
                self._read_on(source)

    def add(self, cohort: Cohort, source: Iterator[Cohort] | None = None) -> None:
        heapq.heappush(self._heap, (self._rank(cohort), next(self._serial), cohort, source))

    def close_sources(self) -> None:
        self._reading = False

    def _read_on(self, source: Iterator[Cohort]) -> None:
        if cohort := next(source, None):
            self.add(cohort, source)
