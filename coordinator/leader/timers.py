"""Deadlines on requests. Acting on one is conditional on the request's version, so a late timer does no harm."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

from ring.clock import Clock
from ring.world import World
from scheduler.model.requests import PLACED, RequestRecord


class Due(NamedTuple):
    """A span. It runs from the time `since`; without one, from each change of `stamp`, and anew after any outage."""

    after: float
    since: float | None = None
    stamp: object = None


class TimerRule(NamedTuple):
    due: Callable[[RequestRecord], Due | None]
    """Asked only of requests that need the leader, or are not placed."""
    change: Callable[[RequestRecord, float], RequestRecord | None]
    """From the record and the cluster's time. None removes the request."""


class Timers:
    """The pending deadlines of all requests."""

    def __init__(self, world: World, clock: Clock) -> None:
        self.rules: list[TimerRule] = []
        self._world = world
        self._clock = clock
        self._set: dict[tuple[str, int], tuple[Due, float]] = {}
        self._heap: list[tuple[float, str, int]] = []

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        if not (_is_timed(old) or _is_timed(new)):
            return
        for number, rule in enumerate(self.rules):
            due = rule.due(new) if new else None
            if due is None:
                self._set.pop((key, number), None)
            elif (key, number) not in self._set or self._set[key, number][0] != due:
                self._start(key, number, due)

    def restart(self) -> None:
        for (key, number), (due, deadline) in self._set.items():
            self._start(key, number, due, math.inf if due.since is None else deadline)

    def take_due(self, most: int) -> list[tuple[str, TimerRule]]:
        """Each stays set until its request changes; `again` offers it once more."""
        due: dict[str, TimerRule] = {}
        while self._heap and self._heap[0][0] <= self._world.now() and len(due) < most:
            deadline, key, number = heapq.heappop(self._heap)
            if (key, number) in self._set and self._set[key, number][1] == deadline:
                due.setdefault(key, self.rules[number])
        return list(due.items())

    def again(self, key: str) -> None:
        for number in range(len(self.rules)):
            if (key, number) in self._set:
                self._push(self._set[key, number][1], key, number)

    def postpone(self, key: str, seconds: float) -> None:
        """Offer the request's overdue timers again only after so long."""
        now = self._world.now()
        for number in range(len(self.rules)):
            if (timer := self._set.get((key, number))) and timer[1] <= now:
                self._set[key, number] = timer[0], now + seconds
        self.again(key)

    def _start(self, key: str, number: int, due: Due, latest: float = math.inf) -> None:
        passed = 0.0 if due.since is None else self._clock.elapsed(due.since)
        deadline = min(self._world.now() + due.after - passed, latest)
        self._set[key, number] = due, deadline
        self._push(deadline, key, number)

    def _push(self, deadline: float, key: str, number: int) -> None:
        heapq.heappush(self._heap, (deadline, key, number))
        if len(self._heap) > 2 * len(self._set) + 1_000:  # Renewals leave their old deadlines behind.
            self._heap = sorted((at, *timer) for timer, (_, at) in self._set.items())


def _is_timed(record: RequestRecord | None) -> bool:
    return record is not None and (record.state != PLACED or record.spec.needs_leader)
