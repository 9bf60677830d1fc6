"""What a shard does for each kind of call. Each function adds to a draft, and does no I/O.

A result, or a refusal, reaches the caller only once the draft has been committed.
"""

from collections.abc import Callable, Sequence

from msgspec import Struct, structs

from ring import codec
from ring.store import Op, put_or_create
from scheduler import kernel
from scheduler.bars import bars, require_local
from scheduler.booking import book, unbook, usage_allowance
from scheduler.draft import Draft
from scheduler.errors import Changed, InUse, NoFit, NotFound
from scheduler.fit import NO_NEEDS
from scheduler.holds import Blocked
from scheduler.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.records import TOMBSTONE, Claim, Entry, request_path
from scheduler.requests import Grant, RequestRecord, RequestSpec, Route
from scheduler.screening import Screening, Sieve

Guard = Callable[[Draft], None]
"""Raises `NoFit` if the rules that a write is about to land under forbid it."""


class Order(Struct, frozen=True, array_like=True, gc=False):
    """One attempt to place a request."""

    spec: RequestSpec
    uid: str
    submitted_at: float
    claim: Claim
    route: Route
    dry_run: bool = False
    asked: RequestSpec | None = None
    """As the client sent it, if `spec` differs."""
    screening: Screening | None = None
    """None if the sender knows of no policy."""

    def record(self, grants: tuple[Grant, ...]) -> RequestRecord:
        return RequestRecord(self.spec, self.uid, grants, self.route, self.submitted_at, asked=self.asked)

    def write(self, grants: tuple[Grant, ...]) -> Op:
        return put_or_create(request_path(self.spec.key), codec.encode(self.record(grants)), self.claim.version)


def tombstone(key: str, claim: Claim) -> Op:
    return put_or_create(request_path(key), TOMBSTONE, claim.version)


def place(draft: Draft, order: Order, sieve: Sieve | None = None, *, patient: bool) -> tuple[Grant, ...]:
    """A `patient` attempt waits for held hosts; any other looks elsewhere."""
    draft.check_claim(order.claim)
    table, spec, held = draft.table, order.spec, draft.holds.held
    require_local(draft, spec)
    needs = bars(table, draft.rules, spec, order.submitted_at)
    allowed = unheld = None if needs is NO_NEEDS else needs.passing
    if held:
        unheld = ~table.mask_of(held) if allowed is None else allowed & ~table.mask_of(held)
    grants = kernel.plan(table, spec, unheld, sieve)
    if grants is None:
        if patient and held and kernel.plan(table, spec, allowed, sieve):
            raise Blocked
        raise NoFit
    usages = book(table.hosts, spec, grants)
    if not order.dry_run:
        draft.stage([order.write(grants)], Entry(placed=[spec.key]), draft.with_usage(usages))
        table.packer.learn(spec)
    return grants


def release(draft: Draft, key: str, claim: Claim, record: RequestRecord | None) -> None:
    """Leave a tombstone, and credit the hosts of the request that was there. All of them are this shard's."""
    draft.check_claim(claim)
    if record is None:
        draft.stage([tombstone(key, claim)], Entry(buried=[key]), {})
        return
    draft.holds.require_free(record.hosts)
    usages = unbook(draft.table.hosts, record.spec, record.debits)
    draft.stage([tombstone(key, claim)], Entry(released=[key]), draft.with_usage(usages))


def write(
    draft: Draft, ops: Sequence[Op], entry: Entry, claim: Claim | None = None, guard: Guard | None = None
) -> None:
    """Commit operations that were prepared elsewhere, on records that this shard keeps no copy of, or holds."""
    if claim:
        draft.check_claim(claim)
    if guard:
        guard(draft)
    draft.stage(ops, entry, {})


def describe_host(draft: Draft, spec: HostSpec, fresh_key: int, if_tag: str | None = None) -> tuple[Host, bool]:
    """Also says whether the host is new."""
    old = draft.table.hosts.get(spec.name)
    if if_tag not in (None, old.record.tag if old else "none"):
        raise Changed(f"host {spec.name} is no longer at the revision {if_tag}; read it again")
    if old is None:
        host = Host(HostRecord(spec, fresh_key), Usage(), 0)
        draft.stage([], Entry(hosts=[spec.name]), {spec.name: host})
        return host, True
    if old.usage.wide_grants and usage_allowance(spec, old.usage) > usage_allowance(old.spec, old.usage):
        raise InUse(
            f"host {spec.name} cannot gain this many resources while it is part of a placement on many hosts, "
            "whose release must fit one transaction"
        )
    return revise_host(draft, old, structs.replace(old.record, spec=spec)), False


def set_host_state(draft: Draft, name: str, state: str) -> Host:
    old = existing_host(draft, name)
    return revise_host(draft, old, old.record.ordered(state))


def delete_host(draft: Draft, name: str) -> None:
    draft.holds.require_free([name])
    if instances := existing_host(draft, name).usage.instances:
        raise InUse(f"host {name} still has {instances} instances; release them first")
    draft.stage([], Entry(hosts=[name]), {name: None})


def existing_host(draft: Draft, name: str) -> Host:
    if name not in draft.table.hosts:
        raise NotFound(f"there is no host {name}")
    return draft.table.hosts[name]


def revise_host(draft: Draft, old: Host, record: HostRecord) -> Host:
    draft.holds.require_free([old.name])
    if record == old.record:
        return old
    revision = old.record.revision + 1
    host = Host(structs.replace(record, revision=revision), structs.replace(old.usage, revision=revision), old.version)
    draft.stage([], Entry(hosts=[old.name]), {old.name: host})
    return host
