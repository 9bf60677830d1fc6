"""A plan: changes to requests that land together or not at all, with the preconditions they were decided under."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import UNSET, Struct, UnsetType

from ring import codec
from ring.store import Op, put_or_create
from scheduler.model.amounts import Amounts
from scheduler.model.edits import runs_longer
from scheduler.model.records import TOMBSTONE, Claim, Entry, Reservation, request_path
from scheduler.model.requests import Constraint, Grant, RequestRecord

Counted = Mapping[Constraint, Sequence[str]]
"""For each `spread`, the label values that it is measured over."""


class Change(NamedTuple):
    """One request's record, before and after. None is no record, and as `new` it leaves a tombstone."""

    key: str
    claim: Claim
    old: RequestRecord | None
    new: RequestRecord | None

    @property
    def rebooks(self) -> bool:
        """Whether it changes what any host or pool has booked."""
        old, new = self.old, self.new
        before, after = old.debits if old else (), new.debits if new else ()
        return before != after or bool(old and new and before and old.spec.members != new.spec.members)

    @property
    def extends(self) -> bool:
        """Whether it lets placed work hold its room past the end that it had given."""
        old, new = self.old, self.new
        return bool(old and new and old.grants and new.grants and runs_longer(old.spec, new.spec))

    @property
    def arriving(self) -> tuple[Grant, ...]:
        """The instances that it adds to each host."""
        before, after = self.old.debits if self.old else (), self.new.debits if self.new else ()
        if not before:
            return after
        gained, arriving = by_host_and_member(after) - by_host_and_member(before), []
        for grant in sorted(after, key=set(before).__contains__) if gained else ():
            if count := min(gained[grant.host, grant.member], grant.count):
                gained[grant.host, grant.member] -= count
                arriving.append(grant.only(list(range(grant.count - count, grant.count))))
        return tuple(arriving)

    def write(self, entry: Entry) -> Op:
        """The store operation. The change is also named in the journal entry."""
        if self.new is None:
            (entry.released if self.old else entry.buried).append(self.key)
        elif self.new.grants and not (self.old and self.old.grants):
            entry.placed.append(self.key)
        else:
            entry.changed.append(self.key)
            entry.became.append("" if self.old and self.old.state == self.new.state else self.new.state)
        data = TOMBSTONE if self.new is None else codec.encode(self.new)
        return put_or_create(request_path(self.key), data, self.claim.version)


class Ticket(Struct, frozen=True, array_like=True, gc=False):
    """The leader's leave for one claim to add this much to the use of a tenant with a quota."""

    tenant: str
    number: int
    config: int
    amounts: Amounts


class Plan(Struct, frozen=True, gc=False):
    """The changes are booked in order, so evictions come before the start that needs their room.

    The other fields matter only to a plan that takes room.
    """

    changes: Sequence[Change]
    config: int | None = None
    """The rules' count of config changes that its policies and quotas were judged under."""
    starts_at: float = 0.0
    """When its work starts or started, which says whether that ends before a reservation."""
    counted: Counted = {}
    ticket: Ticket | None = None
    spare_of: Reservation | None = None
    """It takes only room that this very reservation can spare."""
    ignores_reservation: bool = False
    """For the queue, which makes the reservation, and for moves that make room for its waiter."""
    adopts: bool = False
    """The work already runs. Only room is checked, as every other rule decides what may start."""
    reserves: Reservation | UnsetType | None = UNSET
    """The reservation that is to stand afterwards."""

    @property
    def tenant(self) -> str:
        """The one tenant that may gain by it: that of its last change."""
        last = self.changes[-1].new if self.changes else None
        return last.spec.tenant if last else ""

    @property
    def booked(self) -> list[RequestRecord]:
        """The records, old and new, whose room it gives back, takes, or holds for longer."""
        changes = (change for change in self.changes if change.rebooks or change.extends)
        return [each for change in changes for each in (change.old, change.new) if each and each.debits]


def by_host_and_member(grants: Sequence[Grant]) -> Counter[tuple[str, int]]:
    counts = Counter[tuple[str, int]]()
    for grant in grants:
        counts[grant.host, grant.member] += grant.count
    return counts
