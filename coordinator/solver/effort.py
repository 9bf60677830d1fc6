"""Limits on the stages. Work is counted, so that a result never depends on the machine's speed until time runs out."""

import math
from collections.abc import Callable

Clock = Callable[[], float]

_PASS_OVERHEAD = 1_500  # The fixed cost of a pass's NumPy calls, in hosts.


class Exhausted(Exception):
    pass


class Effort:
    """Raises `Exhausted` after so much work, or so many seconds."""

    def __init__(self, work: float = math.inf, seconds: float = math.inf, clock: Clock = lambda: 0.0) -> None:
        self._work = work
        self._clock = clock
        self._deadline = clock() + seconds

    @property
    def seconds_left(self) -> float:
        return self._deadline - self._clock()

    def part(self, work: float = math.inf, seconds: float = math.inf) -> "Effort":
        return Effort(work, min(seconds, self.seconds_left), self._clock)

    def spend(self, hosts: int, passes: int = 1) -> None:
        """Announce some passes over columns of this length."""
        self._work -= passes * (hosts + _PASS_OVERHEAD)
        self.check()

    def check(self) -> None:
        if self._work < 0 or self.seconds_left <= 0:
            raise Exhausted
