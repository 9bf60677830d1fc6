"""What the holistic pass is asked, and what it answers. Hosts and resources are positions in plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from scheduler.labels import Mask
from scheduler.table import Counts


@dataclass(frozen=True, eq=False)
class Member:
    count: int
    demand: Counts
    """Of one instance, by resource."""
    eligible: Mask
    """By host. It need not take room into account. Members that share the array are prepared once."""
    slots: Counts | None = None
    """The most instances of this member that each host may take."""


@dataclass(frozen=True, eq=False)
class Waiter:
    """A set that starts whole or not at all."""

    members: Sequence[Member]
    priority: int = 0
    age_seconds: float = 0.0
    required: bool = False
    """Never given up for a waiter that is not required, or for any number of later ones."""
    labs: Counts | None = None
    """A code for each host, negative for none. The set stays on hosts of one code."""
    soft_lab: bool = False
    """The set may span labs, and use hosts without one, at a cost."""
    apart: bool = False
    """No two of its instances share a host."""


@dataclass(frozen=True, eq=False)
class Problem:
    resources: Sequence[str]
    free: Counts
    """By host and resource; and likewise the capacity."""
    capacity: Counts
    waiters: Sequence[Waiter]
    """In queue order."""


class Seat(NamedTuple):
    host: int
    member: int
    instances: int


Assignment = Sequence[Sequence[Seat] | None]
"""For each waiter its seats, or None if it goes on waiting."""
