"""What a shard does for each kind of call. Each function adds to a draft, and does no I/O.

A result, or a refusal, reaches the caller only once the draft has been committed.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from msgspec import Struct, msgpack, structs

from ring.store import Op
from scheduler.model import limits
from scheduler.model.booking import usage_allowance
from scheduler.model.errors import Changed, InUse, NoFit, NotFound, TooLarge, Unreadable
from scheduler.model.hosts import Cordon, Host, HostRecord, HostSpec, Usage
from scheduler.model.records import Claim, Entry
from scheduler.model.requests import Grant, RequestRecord, RequestSpec, Route
from scheduler.placement import place as placement
from scheduler.placement.policy_result import PolicyMask, PolicyResult
from scheduler.plan.plan import Change, Counted, Plan, Ticket
from scheduler.plan.validate import check_claim
from scheduler.shard.draft import Draft
from scheduler.shard.holds import Blocked
from scheduler.shard.reservations import reservation_mask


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
    policy_result: PolicyResult | None = None
    """None if the sender knows of no policy."""
    ticket: Ticket | None = None
    heeds_wishes: bool = True
    """If so, a shard takes it only where it meets them all."""
    spares_gpu_hosts: bool = False
    """If so, a shard passes it on sooner than put it on a host with GPUs."""
    submitted_by: str = ""

    def record(self, grants: tuple[Grant, ...]) -> RequestRecord:
        return RequestRecord(
            self.spec, self.uid, grants, self.route, self.submitted_at, asked=self.asked, submitted_by=self.submitted_by
        )

    def plan(self, grants: tuple[Grant, ...], config: int, counted: Counted) -> Plan:
        change = Change(self.spec.key, self.claim, None, self.record(grants))
        return Plan((change,), config, self.submitted_at, counted, self.ticket)


def place(draft: Draft, order: Order, policy_mask: PolicyMask | None = None, *, patient: bool) -> tuple[Grant, ...]:
    """The `policy_mask` is of the policies in force.

    A `patient` attempt waits for held hosts; any other looks elsewhere.
    """
    check_claim(draft.rules, order.claim)
    table, held = draft.table, draft.holds.held
    spec = order.spec if order.heeds_wishes else order.spec.without_wishes
    mask = unheld = reservation_mask(table, draft.rules.binding(spec, order.submitted_at))
    if held:
        unheld = replace(mask, further=(*mask.further, ("held", ~table.mask_of(held))))
    result = placement.place(draft.snapshot, spec, base_mask=unheld, policy_mask=policy_mask)
    if not result.grants:
        if patient and held and placement.place(draft.snapshot, spec, base_mask=mask, policy_mask=policy_mask).grants:
            raise Blocked
        raise NoFit
    if order.spares_gpu_hosts and any(table.hosts[grant.host].spec.devices for grant in result.grants):
        raise NoFit
    draft.apply(order.plan(result.grants, draft.rules.config, result.counted), dry_run=order.dry_run)
    if not order.dry_run:
        table.packer.learn(spec)
    return result.grants


def release(draft: Draft, key: str, claim: Claim, record: RequestRecord | None) -> None:
    """Leave a tombstone, and credit the hosts of the request that was there. All of them are this shard's."""
    draft.apply(Plan((Change(key, claim, record, None),)))


def write(draft: Draft, ops: Sequence[Op], entry: Entry, claim: Claim | None = None) -> None:
    """Commit operations that book nothing, such as a pool's description or a profile."""
    if claim:
        check_claim(draft.rules, claim)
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


def set_host_state(draft: Draft, name: str, state: str, cordon: Cordon | None = None) -> Host:
    old = existing_host(draft, name)
    return revise_host(draft, old, old.record.ordered(state, cordon))


def cordon_gpus(draft: Draft, name: str, numbers: Sequence[int], cordon: Cordon | None) -> Host:
    """None puts them back in service."""
    old = require_readable(existing_host(draft, name))
    return revise_host(draft, old, old.record.with_gpus(numbers, cordon))


def relabel_host(draft: Draft, name: str, changes: Mapping[str, str | None]) -> Host:
    """None removes a label."""
    old = existing_host(draft, name)
    labels = {key: value for key, value in sorted({**old.spec.labels, **changes}.items()) if value is not None}
    spec = structs.replace(old.spec, labels=labels)
    if len(labels) > limits.LABELS or len(msgpack.encode(spec)) > limits.HOST_BYTES:
        raise TooLarge(f"labels: host {name} would be past {limits.LABELS} labels or {limits.HOST_BYTES} bytes")
    return revise_host(draft, old, structs.replace(old.record, spec=spec))


def delete_host(draft: Draft, name: str) -> None:
    draft.holds.require_free([name])
    require_readable(existing_host(draft, name))
    if instances := existing_host(draft, name).usage.instances:
        raise InUse(f"host {name} still has {instances} instances; release them first")
    draft.stage([], Entry(hosts=[name]), {name: None})


def existing_host(draft: Draft, name: str) -> Host:
    if name not in draft.table.hosts:
        raise NotFound(f"there is no host {name}")
    return draft.table.hosts[name]


def require_readable(host: Host) -> Host:
    if host.record.unreadable:
        raise Unreadable(f"host {host.name}: its stored record cannot be read; describe it again, or delete it")
    return host


def revise_host(draft: Draft, old: Host, record: HostRecord) -> Host:
    draft.holds.require_free([old.name])
    require_readable(old)
    if record == old.record:
        return old
    revision = old.record.revision + 1
    host = Host(structs.replace(record, revision=revision), structs.replace(old.usage, revision=revision), old.version)
    draft.stage([], Entry(hosts=[old.name]), {old.name: host})
    return host
