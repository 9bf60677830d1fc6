"""The messages between the backup commands and a replica. Replicas keep no state between calls, so any can answer."""

import re
from collections.abc import Awaitable
from typing import Annotated, Literal, Protocol

from msgspec import Meta, Struct

from ring.store import TRANSACTION_BYTES

RECORDS_PER_PART = 5_000
STORED_BYTES = TRANSACTION_BYTES - 2_000
"""The most for one record of a restore. The rest is for its path, the rules and the journal."""

Count = Annotated[int, Meta(ge=0, lt=2**53)]
Checksum = Annotated[str, Meta(pattern=r"\A[0-9a-f]{64}\Z")]


class LedgerMark(Struct, frozen=True, forbid_unknown_fields=True):
    """A place in the journal."""

    epoch: Count
    sequence: Count
    restores: Count


class LedgerStart(Struct, frozen=True):
    mark: LedgerMark
    format: int
    at: float = 0.0
    """By the cluster's clock."""


class LedgerPage(Struct, frozen=True):
    records: list[tuple[str, bytes]]
    """By path, as stored."""
    next: str | None


class LedgerCatchUp(Struct, frozen=True, forbid_unknown_fields=True):
    since: LedgerMark
    finish: bool = False
    """Pause the shards, if that is what it takes to reach the journal's end."""


class LedgerChanges(Struct, frozen=True):
    records: list[tuple[str, bytes | None]]
    """None for a record that is gone."""
    mark: LedgerMark
    format: int
    behind: bool
    """There was much to read, so more is likely waiting."""
    final: bool
    """Nothing was written after these records were read, so a copy that takes them in is of one moment."""
    rules: bytes
    """As stored, and read after the records."""


class Source(Protocol):
    def start(self) -> Awaitable[LedgerStart]: ...

    def page(self, cursor: str | None) -> Awaitable[LedgerPage]: ...

    def changes(self, question: LedgerCatchUp) -> Awaitable[LedgerChanges]: ...


class Repair(Struct, frozen=True, forbid_unknown_fields=True):
    """A record to count again, as an audit names it."""

    kind: Literal["host", "pool", "group", "usage"]
    name: Annotated[str, Meta(min_length=1, max_length=1_024)]

    def __post_init__(self) -> None:
        pattern = r"[0-9a-f]{16}" if self.kind == "usage" else r"(?!\.\.?\Z)[!-.0-~]+"
        if not re.fullmatch(pattern, self.name):
            raise ValueError(f"name: no {self.kind} record can have this name")


class Repaired(Struct, frozen=True):
    changed: bool


class LedgerBegin(Struct, frozen=True, forbid_unknown_fields=True):
    backup: Checksum
    format: Count
    total: Count


class LedgerPart(Struct, frozen=True, forbid_unknown_fields=True):
    """Records of a restore, from number `first` on. The part that brings the last one ends the restore."""

    backup: Checksum
    first: Count
    records: list[tuple[str, str, bytes]]
    """Each as its kind's noun, its name, and what is to be stored."""
    reservation: bytes = b""
    """In force from the restore's end. Encoded as a record, since JSON has no infinity."""
    identity: bytes = b""
    """Encoded likewise. A backup of format 1 has none."""


class LedgerProgress(Struct, frozen=True):
    records: int
    """Written so far; or, when a restore is abandoned, removed by this call."""
    ended: bool


class RestoreTarget(Protocol):
    def begin(self, begin: LedgerBegin) -> Awaitable[LedgerProgress]: ...

    def write(self, part: LedgerPart) -> Awaitable[LedgerProgress]: ...

    def abandon(self) -> Awaitable[LedgerProgress]: ...
