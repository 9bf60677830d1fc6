"""The failure detector for hosts, and the rate limit on rescheduling their work. No I/O; time is passed in.

A host is lost after one grace of silence. After its first loss it is back with its next heartbeat. After each further
one it must first be heard without a break for twice as long as the time before, starting with one grace.

docs/reference/moves.md lists the limits for users.
"""

from dataclasses import dataclass

DEFAULT_GRACE_SECONDS = 30.0
GRACE_SECONDS = (1.0, 86_400.0)
"""The least and the most."""


@dataclass(frozen=True)
class FailoverSettings:
    tick_seconds: float = 0.25
    stall_seconds: float = 2.0
    """A replica that did not run for this long has had an outage."""
    flap_memory_seconds: float = 600.0
    """A host that has been back for this long has its losses forgotten."""
    longest_probation_seconds: float = 600.0
    round_seconds: float = 1.0
    """Between the coordinator's looks at lost hosts."""
    burst: int = 10
    requests_per_second: float = 2.0
    brake_hosts: int = 3
    brake_share: float = 1 / 3
    """The brake is on while at least `brake_hosts`, and more than this share of the watched hosts, are quiet."""
    written_off_seconds: float = 3_600.0
    """An empty host that has not been heard for this long says nothing about an outage now."""
    brake_seconds: float = 300.0
    braked_requests_per_second: float = 0.1
    """Once the brake has been on for `brake_seconds`."""


_MOST_DOUBLINGS = 20


@dataclass(slots=True)
class _LastHeard:
    grace: float
    silent_since: float
    heard_at: float
    """Or first watched. Unlike `silent_since`, it does not start again after an outage."""
    steady_since: float | None = None
    """When the present run of heartbeats began."""
    losses: int = 0
    back_at: float | None = None


class FailureDetector:
    """Tracks when an owner last heard each of its hosts, and decides which are lost."""

    def __init__(self, pace: FailoverSettings) -> None:
        self._pace = pace
        self._by_host: dict[str, _LastHeard] = {}

    def __len__(self) -> int:
        return len(self._by_host)

    def restart(self, graces: dict[str, float], now: float) -> None:
        """Watch exactly these hosts, each with its whole grace before it."""
        self._by_host = {name: self._by_host.get(name) or _LastHeard(grace, now, now) for name, grace in graces.items()}
        for name, heard in self._by_host.items():
            heard.grace, heard.silent_since = graces[name], now

    def forget(self, name: str) -> None:
        self._by_host.pop(name, None)

    def hear(self, name: str, grace: float, now: float) -> None:
        heard = self._by_host.get(name) or self._by_host.setdefault(name, _LastHeard(grace, now, now))
        if heard.steady_since is None or now - heard.silent_since >= heard.grace:
            heard.steady_since = now
        heard.grace, heard.silent_since, heard.heard_at = grace, now, now

    def is_silent(self, name: str, now: float) -> bool:
        heard = self._by_host.get(name)
        return heard is not None and now - heard.silent_since >= heard.grace

    def silent(self, now: float, part_of_grace: float = 1.0) -> list[str]:
        return [name for name, each in self._by_host.items() if now - each.silent_since >= each.grace * part_of_grace]

    def long_gone(self, now: float) -> list[str]:
        return [name for name, each in self._by_host.items() if now - each.heard_at >= self._pace.written_off_seconds]

    def note_loss(self, name: str, now: float) -> None:
        if heard := self._by_host.get(name):
            forgiven = heard.back_at is not None and now - heard.back_at >= self._pace.flap_memory_seconds
            heard.losses = 1 if forgiven else heard.losses + 1

    def note_return(self, name: str, now: float) -> None:
        if heard := self._by_host.get(name):
            heard.back_at = now

    def may_return(self, name: str, now: float) -> bool:
        """For a lost host that has just been heard."""
        heard = self._by_host[name]
        if heard.losses < 2:
            return True
        probation = heard.grace * 2 ** min(heard.losses - 2, _MOST_DOUBLINGS)
        steady_for = 0.0 if heard.steady_since is None else now - heard.steady_since
        return bool(steady_for >= min(probation, self._pace.longest_probation_seconds))


class Throttle:
    """The rate limit on requests that leave lost hosts: a token bucket with a circuit breaker.

    Many hosts that fall silent together are more likely cut off from the scheduler than dead. So the breaker first
    stops all moves, and if the silence lasts it allows them at a low rate.
    """

    def __init__(self, pace: FailoverSettings) -> None:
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
