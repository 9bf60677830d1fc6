"""The API of history and accounting."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated

from ringyard.api.endpoints import PAGING, TENANT, Parameter, Section
from ringyard.api.fields import Name
from ringyard.api.replies import Document, Listing, Nullable, Numbers, Time, so_far
from ringyard.api.roles import Access

OUTCOMES = ("released", "cancelled", "expired", "preempted", "succeeded", "failed", "unknown")


@dataclass(frozen=True, kw_only=True, slots=True)
class Evictor:
    """The request that took a run's room. Both fields are null for a tenant that the token may not see."""

    tenant: Nullable[str] = None
    id: Nullable[str] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PastRun:
    """From one start of a request until it lost or gave back its room."""

    placed_at: Time
    ended_at: Time
    hosts: tuple[str, ...] = ()
    """All that it used, before and after moves."""
    resources: Numbers = field(default_factory=dict)
    """The most that it held at once, over all its instances."""
    cause: str = ""
    """Why it ended."""
    evicted_by: Nullable[Evictor] = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PastRequest(Document):
    """A request that has ended, or was released."""

    id: str
    tenant: str
    uid: str
    submitted_by: Nullable[str] = None
    """The name of the token."""
    submitted_at: Time
    ended_at: Time
    outcome: Annotated[str, so_far(*OUTCOMES)]
    cause: str = ""
    waited: dict[str, float] = field(default_factory=dict)
    """Seconds in the queue, by the code of what held it back."""
    runs: tuple[PastRun, ...] = ()
    """The oldest first."""
    incomplete: bool = False
    """Some of its waits or runs are missing."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Account(Document):
    """What one tenant held in a span."""

    tenant: str
    seconds: Numbers = field(default_factory=dict)
    """Amounts times the seconds for which they were held."""


@dataclass(frozen=True, kw_only=True, slots=True)
class HistoryGap:
    """A span for which requests and use may be missing."""

    since: Time
    until: Nullable[Time] = None
    """Null while it lasts."""
    cause: str


@dataclass(frozen=True, kw_only=True, slots=True)
class HistoryCoverage:
    """How complete the history is for a span."""

    recorded_until: Nullable[Time] = None
    """What happened later is yet to be recorded. Null before the first write."""
    gaps: tuple[HistoryGap, ...] = ()
    """The newest hundred in the span."""


@dataclass(frozen=True, kw_only=True, slots=True)
class HistoryListing(Listing[PastRequest]):
    """One page of history, newest first."""

    coverage: HistoryCoverage


@dataclass(frozen=True, kw_only=True, slots=True)
class AccountListing(Listing[Account]):
    """One page of accounts, by tenant."""

    coverage: HistoryCoverage


_SPAN = (
    Parameter("since", datetime, "The start of the span, with a zone.", "2027-01-01T00:00:00Z"),
    Parameter("until", datetime, "The end of the span, which is no part of it."),
)
_ID = Parameter("id", Name, "Only the requests that had this id.")
_HOST = Parameter("host", Name, "Only those that ran on this host.")

HISTORY = Section("history", "What ran, why it waited, and who used what. It may lag by seconds, and is 404 when off.")
LIST_HISTORY = HISTORY.add(
    "list_history",
    "GET /v1/history",
    Access.READ_REQUESTS,
    "List the requests that ended in a span",
    HistoryListing,
    query=(TENANT, _ID, _HOST, *_SPAN, *PAGING),
    misses=True,
)
LIST_ACCOUNTS = HISTORY.add(
    "list_accounts",
    "GET /v1/accounting",
    Access.READ_REQUESTS,
    "Add up what each tenant held in a span",
    AccountListing,
    query=(TENANT, *_SPAN, *PAGING),
    misses=True,
    detail="Work that still runs counts too.",
)
