"""Counts and timings of one replica, kept as plain numbers so that noting one costs next to nothing."""

import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable

BOUNDS_SECONDS = (0.0005, 0.001, 0.002, 0.003, 0.005, 0.01, 0.02, 0.03, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0)


class Timing:
    __slots__ = ("bounds", "counts", "seconds")

    def __init__(self, bounds: tuple[float, ...] = BOUNDS_SECONDS) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        """Of those above the bound before, and at most this one. The last has no bound."""
        self.seconds = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += 1
        if seconds > 0:  # The clock may have been set back.
            self.seconds += seconds


class Meter:
    """A replica's counters and timings.

    Names and labels come from the code, never from users, so that they stay few.
    """

    def __init__(self, clock: Callable[[], float] = time.time) -> None:
        """The event loop's own clock will not do, as uvloop's moves in whole milliseconds."""
        self.clock = clock
        self.counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        self.timings: defaultdict[str, Timing] = defaultdict(Timing)

    def count(self, name: str, label: str = "") -> None:
        self.counts[name, label] += 1

    def time(self, name: str, seconds: float) -> None:
        self.timings[name].add(seconds)

    def total(self, name: str) -> int:
        return sum(self.by_label(name).values())

    def by_label(self, name: str) -> dict[str, int]:
        return {label: count for (counted, label), count in self.counts.items() if counted == name}
