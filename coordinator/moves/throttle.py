"""How many requests may leave lost hosts now: a token bucket with a brake. No I/O; time is passed in.

Many hosts that fall silent together more likely lost their way to the scheduler than their work. So the brake first
stops all moves, and if the silence lasts it lets them go at a trickle.
"""

from coordinator.moves.pace import Pace


class Throttle:
    def __init__(self, pace: Pace) -> None:
        self.braked_since: float | None = None
        self._pace = pace
        self._tokens = float(pace.burst)
        self._updated: float | None = None

    @property
    def open(self) -> bool:
        return self._tokens >= 1

    def update(self, watched: int, quiet: int, now: float) -> None:
        pace = self._pace
        since, self._updated = now if self._updated is None else self._updated, now
        if quiet < pace.brake_hosts or quiet <= watched * pace.brake_share:
            self.braked_since = None
            self._tokens = min(self._tokens + (now - since) * pace.requests_per_second, pace.burst)
        elif self.braked_since is None:
            self.braked_since, self._tokens = now, 0.0
        else:
            trickling_for = max(now - max(since, self.braked_since + pace.brake_seconds), 0.0)
            self._tokens = min(self._tokens + trickling_for * pace.braked_requests_per_second, 1.0)

    def spend(self) -> None:
        self._tokens -= 1

    def calm(self) -> None:
        """No host is lost, so the next silence is another one."""
        self.braked_since = None
