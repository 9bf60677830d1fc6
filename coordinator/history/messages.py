"""What the history's service and its database say to each other. Times are microseconds since 1970."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from coordinator.history.timeline import Timeline
from ring.errors import Fault
from ring.journal import Position
from scheduler.plan.transitions import ReasonChange, Transition

END_OF_TIME = 2**62


class DatabaseFailed(Fault):
    """The history's database did not answer, or cannot be used. The detail may name its host and its user."""

    code = "unavailable"


class Gap(Struct, frozen=True):
    """A span for which requests and use may be missing."""

    since: int
    until: int | None
    """None while it lasts."""
    cause: str


class Progress(Struct, frozen=True):
    """How far the journal has been recorded. It is written in the same transaction as what was recorded."""

    ledger: str
    origin: int
    """Tells the store, and so the journal, from any other that has held this ledger."""
    position: Position
    recorded_until: int
    gap: Gap | None = None
    """One that is open: the ledger has yet to be compared with the history."""
    serial: int = 0
    """Raised by every write."""


class Batch(NamedTuple):
    """All that one transaction records."""

    progress: Progress
    """As it is to be afterwards."""
    changes: Sequence[Transition | ReasonChange]
    gap: Gap | None = None
    """The gap that the changes follow or fall in. If it has an end, it is closed with this batch."""
    stored: Mapping[str, Transition] | None = None
    """After a gap: the ledger's requests by uid, read before the last of the changes were."""


class Query(NamedTuple):
    tenant: str | None = None
    id: str | None = None
    host: str | None = None
    since: int = 0
    until: int = END_OF_TIME


class Coverage(NamedTuple):
    """How complete an answer is."""

    progress: Progress | None
    """None before the first write."""
    gaps: list[Gap]


class TimelinePage(NamedTuple):
    items: list[Timeline]
    coverage: Coverage


class HeldTotals(NamedTuple):
    held: dict[str, dict[str, float]]
    """By tenant and resource: stored units times seconds."""
    coverage: Coverage
