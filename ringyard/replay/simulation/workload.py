"""What every format is read into for a simulation."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from scheduler.errors import Invalid
from scheduler.hosts import HostSpec
from scheduler.requests import Member


class Arrival(NamedTuple):
    id: str
    member: Member
    at: float
    """In seconds, as is the duration."""
    duration: float | None = None
    """None if it never departs."""


@dataclass(frozen=True)
class Workload:
    hosts: list[HostSpec]
    arrivals: list[Arrival]
    """Those of one moment are offered in this order."""
    notes: list[str] = field(default_factory=list)
    """How the files were understood."""

    def with_fewer_hosts(self, fewer: int) -> "Workload":
        """Take hosts at even steps through the list, so that each kind loses its part."""
        count = len(self.hosts)
        if fewer >= count:
            raise Invalid(f"--fewer-hosts: the trace has only {count:,} hosts, and at least one must stay")
        gone = {(2 * step + 1) * count // (2 * fewer) for step in range(fewer)}
        return replace(self, hosts=[host for index, host in enumerate(self.hosts) if index not in gone])

    def without_departures(self) -> "Workload":
        return replace(self, arrivals=[arrival._replace(duration=None) for arrival in self.arrivals])
