"""How soon a silent host is given up, and how fast its work is placed again. docs/moves.md lists these for users."""

from dataclasses import dataclass

DEFAULT_GRACE_SECONDS = 30.0
GRACE_SECONDS = (1.0, 86_400.0)
"""The least and the most."""


@dataclass(frozen=True)
class Pace:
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
