"""The cluster's clock: one time for all replicas, which runs on their monotonic clocks.

It is set to the wall clock only by a *step*, which the coordinator stores first. What a step forward skips is a *gap*,
and counts towards no span. So `elapsed` never exceeds the time that has really passed, whatever any wall clock does.
"""

import asyncio
import math
from collections.abc import Sequence

from msgspec import Struct

from ring.world import World

TOLERANCE_SECONDS = 2.0
SYNC_SECONDS = 1.0
_TRUSTED_SECONDS = 2 * SYNC_SECONDS  # For so long after it has read the record, a replica stamps without reading again.
_MOST_GAPS = 100

Gap = tuple[float, float]


class ClockRecord(Struct, frozen=True):
    time: float = 0.0
    """A time that the clock has reached, or 0 if it has never run."""
    steps: int = 0
    gaps: tuple[Gap, ...] = ()
    """In order, and apart."""
    began_at: float = 0.0
    """When the clock first ran. No backup holds it, so it tells this store from any other."""

    def stepped(self, start: float, end: float) -> "ClockRecord":
        """The record after a step from one time to another."""
        back_to = min(start, end) if start else end
        gaps = [(first, min(last, back_to)) for first, last in self.gaps if first < back_to]
        if start and end > start:
            gaps.append((start, end + _TRUSTED_SECONDS))  # Other replicas may still stamp by the old time.
        if len(gaps) > _MOST_GAPS:  # Joining the nearest two loses the least time.
            at = min(range(len(gaps) - 1), key=lambda index: gaps[index + 1][0] - gaps[index][1])
            gaps[at : at + 2] = [(gaps[at][0], gaps[at + 1][1])]
        return ClockRecord(end, self.steps + 1, tuple(gaps), self.began_at or end)


def agreed_error(errors: Sequence[float], voters: int) -> float:
    """How far the cluster's time is off by most of the voters' wall clocks; 0 unless most agree on the direction."""
    majority = voters // 2 + 1
    for sign in (1, -1):
        far = sorted((sign * error for error in errors if sign * error > TOLERANCE_SECONDS), reverse=True)
        if len(far) >= majority:
            return sign * far[majority - 1]
    return 0.0


class Clock:
    def __init__(self, world: World) -> None:
        self.record = ClockRecord()
        self.aligned = False
        """Whether this replica has the cluster's time. Nothing may be stamped or judged without it."""
        self._wall_time = world.wall_time
        self._monotonic = world.monotonic or asyncio.get_running_loop().time
        self._offset = self._wall_time() - self._monotonic()
        self._read_at = -math.inf

    @property
    def current(self) -> bool:
        """Whether it is aligned, and any step that it has missed is recent enough to lie within its gap."""
        return self.aligned and self._monotonic() - self._read_at < _TRUSTED_SECONDS

    def compare(self, stored: ClockRecord) -> None:
        """With the record as it has just been read."""
        self.aligned &= stored.steps == self.record.steps
        self._read_at = self._monotonic()

    def time(self) -> float:
        """Seconds since 1970."""
        return self._monotonic() + self._offset

    def error(self) -> float:
        """How far this machine's wall clock is ahead of the cluster's time."""
        return self._wall_time() - self.time()

    def elapsed(self, since: float) -> float:
        """The seconds that have certainly passed since a stamp."""
        now = self.time()
        skipped = sum(max(min(last, now) - max(first, since), 0.0) for first, last in self.record.gaps)
        return max(now - since - skipped, 0.0)

    def ago(self, seconds: float) -> float:
        """The latest stamp since which so many seconds have certainly passed."""
        now = self.time()
        stamp = now - seconds
        for first, last in reversed(self.record.gaps):
            if stamp < min(last, now):
                stamp -= max(min(last, now) - first, 0.0)
        return stamp

    def align(self, record: ClockRecord, shift: float) -> None:
        self.record, self.aligned = record, True
        self._offset += shift
