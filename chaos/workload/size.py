"""How large and how fast a workload is."""

from dataclasses import dataclass

FEATURES = ("gpus", "pools", "constraints", "groups", "cells")
ANNEX_FEATURES = (
    *("queue", "preemption", "quotas", "leases", "resizes", "moves", "heartbeats"),
    *("policies", "phases", "jobs", "units", "documents", "events", "audits"),
)


@dataclass(frozen=True)
class Size:
    hosts: int = 12
    """At least 4, so that every rack and every kind of host is there."""
    clients: int = 6
    seats: int = 4
    """Hosts with room for one instance, each with a client of its own that knows when it must be free."""
    operations: int | None = None
    """The mixed phase ends after about this many calls, if nobody stops it sooner."""
    rate: float = 50.0
    """The most calls a second, on average, over the plain clients."""
    patience: float = 20.0
    """The seconds after which even a patient client hangs up."""
    seat_seconds: float = 3.0
    """How long a seat stays taken, on average."""
    recovery_seconds: float = 120.0
    """How long a healed cluster may fail one call and its repeats."""
    features: tuple[str, ...] = FEATURES
    annex: tuple[str, ...] = ANNEX_FEATURES
    """Without any, there is no annex."""
    annex_pace: float = 0.5
    """The annex's own rate, as a multiple of `rate`. Heartbeats and the event stream come on top."""
    bookers: int = 8
    """The clients that submit the annex's requests."""
    grace_seconds: float = 3.0
    """Of the hosts that send heartbeats. An outage shows something only if it lasts longer."""
