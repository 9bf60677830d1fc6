"""A gate's memory: it follows its rule only once the rule has kept its answer for a while, and opens by degrees."""

from dataclasses import dataclass

from scheduler.policy.documents import Policy


@dataclass(slots=True)
class Damper:
    open: bool
    differs_since: float | None = None
    """Since when the rule has said otherwise, without a break."""

    def observe(self, policy: Policy, holds: bool, now: float) -> None:
        if self.differs_since is not None and self.seconds_left(policy, now) <= 0:
            self.open, self.differs_since = not self.open, None
        if holds == self.open:
            self.differs_since = None
        elif not (policy.close_after if self.open else policy.open_after):
            self.open = holds
        elif self.differs_since is None:
            self.differs_since = now

    def seconds_left(self, policy: Policy, now: float) -> float:
        assert self.differs_since is not None
        return self.differs_since + (policy.close_after if self.open else policy.open_after) - now


class Pace:
    """Lets so many through per second. It saves up one, and `burst_seconds` more."""

    def __init__(self, per_second: float, burst_seconds: float, now: float) -> None:
        self._per_second = per_second
        self._most = 1 + per_second * burst_seconds
        self._saved, self._at = 1.0, now

    def has_room(self, now: float) -> bool:
        self._saved, self._at = min(self._saved + (now - self._at) * self._per_second, self._most), now
        return self._saved >= 1

    def take(self) -> None:
        self._saved -= 1
