"""When an owner last heard each of its hosts, and what follows from that. No I/O; time is passed in.

A host is lost after one grace of silence. After its first loss it is back with its next heartbeat. After each further
one it must first be heard without a break for twice as long as the time before, starting with one grace.
"""

from dataclasses import dataclass

from coordinator.moves.pace import Pace

_MOST_DOUBLINGS = 20


@dataclass(slots=True)
class _Pulse:
    grace: float
    silent_since: float
    heard_at: float
    """Or first watched. Unlike `silent_since`, it does not start again after an outage."""
    steady_since: float | None = None
    """When the present run of heartbeats began."""
    losses: int = 0
    back_at: float | None = None


class Pulses:
    def __init__(self, pace: Pace) -> None:
        self._pace = pace
        self._by_host: dict[str, _Pulse] = {}

    def __len__(self) -> int:
        return len(self._by_host)

    def restart(self, graces: dict[str, float], now: float) -> None:
        """Watch exactly these hosts, each with its whole grace before it."""
        self._by_host = {name: self._by_host.get(name) or _Pulse(grace, now, now) for name, grace in graces.items()}
        for name, pulse in self._by_host.items():
            pulse.grace, pulse.silent_since = graces[name], now

    def forget(self, name: str) -> None:
        self._by_host.pop(name, None)

    def hear(self, name: str, grace: float, now: float) -> None:
        pulse = self._by_host.get(name) or self._by_host.setdefault(name, _Pulse(grace, now, now))
        if pulse.steady_since is None or now - pulse.silent_since >= pulse.grace:
            pulse.steady_since = now
        pulse.grace, pulse.silent_since, pulse.heard_at = grace, now, now

    def is_silent(self, name: str, now: float) -> bool:
        pulse = self._by_host.get(name)
        return pulse is not None and now - pulse.silent_since >= pulse.grace

    def silent(self, now: float, part_of_grace: float = 1.0) -> list[str]:
        return [name for name, each in self._by_host.items() if now - each.silent_since >= each.grace * part_of_grace]

    def long_gone(self, now: float) -> list[str]:
        return [name for name, each in self._by_host.items() if now - each.heard_at >= self._pace.written_off_seconds]

    def note_loss(self, name: str, now: float) -> None:
        if pulse := self._by_host.get(name):
            forgiven = pulse.back_at is not None and now - pulse.back_at >= self._pace.flap_memory_seconds
            pulse.losses = 1 if forgiven else pulse.losses + 1

    def note_return(self, name: str, now: float) -> None:
        if pulse := self._by_host.get(name):
            pulse.back_at = now

    def may_return(self, name: str, now: float) -> bool:
        """For a lost host that has just been heard."""
        pulse = self._by_host[name]
        if pulse.losses < 2:
            return True
        probation = pulse.grace * 2 ** min(pulse.losses - 2, _MOST_DOUBLINGS)
        steady_for = 0.0 if pulse.steady_since is None else now - pulse.steady_since
        return bool(steady_for >= min(probation, self._pace.longest_probation_seconds))
