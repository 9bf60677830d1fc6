"""The API of the calendar: maintenance windows, loans and advance reservations."""

from dataclasses import dataclass
from typing import Annotated

from ringyard.api.decoding import Body
from ringyard.api.endpoints import PAGING, Section, Takes
from ringyard.api.fields import DurationOrNone, Name, Where, bounded, whole_from
from ringyard.api.replies import ConfigListing, Document, NoContent, Nullable, Omitted, Time, so_far
from ringyard.api.roles import Access
from scheduler.model import limits

UPCOMING, ACTIVE, ENDED = "upcoming", "active", "ended"
MOST_TENANTS = 100
REASON_CHARS = 500

_TimeText = Annotated[str, bounded(format="date-time")]


class ReservationBody(Body, kw_only=True):
    name: Name | None = None
    where: Where | None = None
    """Its hosts. Needed unless `count` is given; an empty selector is every host."""
    count: Annotated[int | float, whole_from(1, limits.HOSTS_IN_CALL)] | None = None
    """Take so many of the matching hosts, chosen now."""
    start: _TimeText | None = None
    """With a zone. By default now."""
    end: _TimeText | None = None
    """With a zone. By default never."""
    every: DurationOrNone = None
    """Repeat it at this interval."""
    tenants: Annotated[list[Name], bounded(maxItems=MOST_TENANTS)] = []
    """Only these get the hosts. With none it is maintenance."""
    reason: Annotated[str, bounded(maxLength=REASON_CHARS)] = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class ReservedTime:
    """The present or next time of a reservation."""

    name: str
    start: Time
    end: Nullable[Time] = None
    active: bool = False
    tenants: tuple[str, ...] = ()
    reason: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class Overlap:
    """A request that stays on a reservation's hosts. Both fields are null for a tenant that the token may not see."""

    tenant: Nullable[str] = None
    id: Nullable[str] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Reservation(Document):
    """Hosts that only some tenants get for a time, or nobody."""

    name: str
    state: Annotated[str, so_far(UPCOMING, ACTIVE, ENDED)]
    where: Where = ""
    count: Nullable[int] = None
    start: Time
    end: Nullable[Time] = None
    every: Nullable[float] = None
    """In seconds."""
    next_start: Nullable[Time] = None
    """Of the time that is under way, or else of the next; null once it has ended."""
    next_end: Nullable[Time] = None
    tenants: tuple[str, ...] = ()
    reason: str = ""
    hosts: Omitted[tuple[str, ...]] = ()
    """Those that it covers now. In a list, only if it has a `count`."""
    overlapping: Omitted[tuple[Overlap, ...]] = ()
    """Work on its hosts that cannot be evicted, and may not end in time. Not in a list."""


_ONE = "/v1/reservations/{name}"
_EXAMPLE = {"where": "rack=r9", "start": "2100-01-05T02:00:00Z", "end": "2100-01-05T06:00:00Z", "reason": "new switch"}

RESERVATIONS = Section("reservations", "The calendar: maintenance windows, loans and advance reservations.")
PUT_RESERVATION = RESERVATIONS.add(
    "put_reservation",
    f"PUT {_ONE}",
    Access.ADMINISTER,
    "Create or replace a reservation",
    Reservation,
    Takes(ReservationBody, _EXAMPLE),
    statuses=(200, 201),
    conflicts=("in_use",),
    detail="Preemptible work of other tenants is evicted at its start.",
)
LIST_RESERVATIONS = RESERVATIONS.add(
    "list_reservations",
    "GET /v1/reservations",
    Access.READ_CLUSTER,
    "List reservations",
    ConfigListing[Reservation],
    query=PAGING,
)
GET_RESERVATION = RESERVATIONS.add(
    "get_reservation", f"GET {_ONE}", Access.READ_CLUSTER, "Read a reservation", Reservation
)
DELETE_RESERVATION = RESERVATIONS.add(
    "delete_reservation", f"DELETE {_ONE}", Access.ADMINISTER, "Delete a reservation", NoContent
)
