"""Replies about jobs, as typed values."""

from dataclasses import dataclass, field
from typing import Any

from ringyard.client.replies import Amount, Document


@dataclass(frozen=True, kw_only=True, slots=True)
class Job:
    """An instance that a host's worker is to run. `key` names it for as long as it keeps its place."""

    key: str
    tenant: str
    request: str
    member: str
    index: int
    run: dict[str, Any]
    resources: dict[str, Amount] = field(default_factory=dict)
    limits: dict[str, Amount] = field(default_factory=dict)
    """The most that it may use, which can be more than is booked. A resource that is absent has no limit."""
    gpus: tuple[int, ...] = ()
    cells: tuple[int, ...] = ()
    attempt: str | None = None
    """Under which it was claimed on this host."""
    receipt: str = ""
    """To keep, for `recover_job`."""
    held: bool = False
    """It must not begin yet."""


@dataclass(frozen=True, kw_only=True, slots=True)
class LogRead:
    """Somebody waits for the log of the job with this key."""

    id: str
    job: str
    offset: int


@dataclass(frozen=True, kw_only=True, slots=True)
class Work(Document):
    """All that a host's worker has to do."""

    version: str
    incarnation: str = ""
    jobs: tuple[Job, ...] = ()
    log_reads: tuple[LogRead, ...] = ()


@dataclass(frozen=True, kw_only=True, slots=True)
class Recovered(Document):
    """What a restored ledger makes of an earlier job. With a `hindrance`, ask again."""

    booked: bool
    hindrance: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class LogPage(Document):
    """Part of a log. Ask again from `next`; there is no more once a page is empty and has `ended`."""

    text: str
    offset: int
    """In bytes. Later than was asked if the log's start has been dropped."""
    next: int
    ended: bool
