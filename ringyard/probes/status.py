"""What the coordinator knows of each probe's last run, and how other replicas ask for it."""

from msgspec import Struct

from ring.link import Method


class Status(Struct, frozen=True, omit_defaults=True):
    state: str
    """`ok` or `failed`; `starting` before the first run has ended; `unknown` while no coordinator answers."""
    at: float | None = None
    seconds: float | None = None
    value: float | None = None
    hosts: int | None = None
    skipped: int | None = None
    """Hosts in the answer that the cluster lacks."""
    error: str | None = None


class Names(Struct, frozen=True):
    names: list[str]


class Statuses(Struct, frozen=True):
    by_name: dict[str, Status]


STATUSES = Method("probe_statuses", Names, Statuses)
