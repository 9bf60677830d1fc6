"""The one check of a plan. It is pure, and runs inside the group commit, on the records that the transaction guards.

Invariant: whatever decided a plan, it lands only if its claims are current, and all that it takes fits its hosts and
pools, keeps its constraints and groups, is covered by its tenant's quota, was judged under the policies in force, and
leaves alone both reserved room and the hosts that the calendar keeps for others.
"""

from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct, structs

from scheduler.model.amounts import Amounts
from scheduler.model.booking import book, rebook, unbook
from scheduler.model.calendar import Calendar
from scheduler.model.config import Config
from scheduler.model.errors import Conflicted, GroupConflict, NeedsCoordinator, NoFit
from scheduler.model.groups import Group, GroupCounts, Sides, groups_in, rule_of, sides_by_host
from scheduler.model.hosts import Host
from scheduler.model.instances import arrived
from scheduler.model.pools import Pool, book_pools, pool_debits, pools_of
from scheduler.model.records import RESERVED, Claim, Rules
from scheduler.model.requests import Constraint, Grant, RequestRecord, RequestSpec, request_key
from scheduler.model.tenants import TenantTree, tenant_tree
from scheduler.placement.charges import HostSpecs, held, specs_of
from scheduler.plan.checker import is_whole, split_segments, violations
from scheduler.plan.plan import Change, Plan, by_host_and_member


class View(Struct, frozen=True, gc=False):
    """The ledger as the transaction has it so far. Of what a plan names, whatever is missing here does not exist."""

    rules: Rules
    config: Config
    hosts: Mapping[str, Host]
    pools: Mapping[str, Pool] = {}
    groups: Mapping[str, Group] = {}
    counts: Mapping[str, GroupCounts] = {}
    """Needed only of the groups that gain an instance."""
    calendar: Calendar | None = None


class Recounted(NamedTuple):
    """A change to a group's instances on one host."""

    host: str
    value: str | None
    sides: Sides


class Effects(Struct, gc=False):
    """What a valid plan does besides writing its requests."""

    hosts: dict[str, Host] = {}
    pools: dict[str, Pool] = {}
    groups: dict[str, Group | None] = {}
    """None for one that is left empty."""
    counts: dict[str, list[Recounted]] = {}


def validate(plan: Plan, view: View) -> Effects:
    """Raises `Conflicted` if a record is not as the plan has it, and `NoFit` if it has to be decided again."""
    effects = Effects()
    for change in plan.changes:
        check_claim(view.rules, change.claim)
        if not change.rebooks:
            if change.extends:
                _check_extension(plan, view, change)
            continue
        old = change.old if change.old and change.old.debits else None
        new = change.new if change.new and change.new.debits else None
        if not new and plan.config not in (None, view.rules.config):
            raise NoFit("the config that it was to end under has changed")
        _book_hosts(plan, view, effects, old, new)
        if old and old.spec.shares_records:
            _credit_shared(view, effects, old)
        if new:
            try:
                _admit(plan, view, effects, old, new, change.arriving)
            except GroupConflict as conflict:  # The row may be stale, so only a new decision can refuse.
                raise NoFit(conflict.detail) from None
    if effects.pools:
        _check_pools(view, effects)
    if view.config.items and plan.config is not None and not plan.adopts:  # Without a config, it takes no room.
        _check_quota(plan, view)
    return effects


def check_claim(rules: Rules, claim: Claim) -> None:
    # A claim newer than these rules needs no check: the rules' own version will fail the commit.
    if claim.sweep < rules.sweep:
        raise Conflicted("tombstones were deleted since the id was looked at")


def check_calendar(
    calendar: Calendar,
    hosts: Mapping[str, Host],
    record: RequestRecord,
    taken: Sequence[Grant],
    but: Container[str] = (),
) -> None:
    """Raises `NoFit`, with `reasons`, if a window keeps the request from taking this room."""
    names = {grant.host for grant in taken} & hosts.keys()
    for each in calendar.closed_to(record.spec, record.started_at):
        if each.name not in but and (closed := [name for name in names if each.window.covers(hosts[name].spec)]):
            raise NoFit(f"the reservation {each.name} keeps host {min(closed)}", reasons={each.cause: len(closed)})


def quota_growth(plan: Plan, tree: TenantTree, hosts: HostSpecs) -> Amounts:
    """What the plan adds to its tenant's use, in the counters that a quota or a guarantee limits."""
    growth = dict.fromkeys(sorted(tree.limited(plan.tenant)), 0)
    for change in plan.changes:
        for record, sign in (change.old, -1), (change.new, 1):
            charge = held(tree, record, hosts) if record and record.spec.tenant == plan.tenant else {}
            for resource in growth.keys() & charge.keys():
                growth[resource] += sign * charge[resource]
    return {resource: amount for resource, amount in growth.items() if amount > 0}


def _book_hosts(plan: Plan, view: View, effects: Effects, old: RequestRecord | None, new: RequestRecord | None) -> None:
    hosts = ChainMap(effects.hosts, view.hosts) if effects.hosts else view.hosts  # type: ignore[arg-type]
    if old:
        usages = rebook(hosts, old, new, running=plan.adopts) if new else unbook(hosts, old.spec, old.debits)
    else:
        assert new
        usages = book(hosts, new.spec, new.debits, running=plan.adopts)
    for name, usage in usages.items():
        host = view.hosts[name]
        if not host.record.unreadable:  # It takes nothing, and is credited when it is recounted.
            effects.hosts[name] = Host(host.record, usage, host.version)


def _admit(
    plan: Plan, view: View, effects: Effects, old: RequestRecord | None, new: RequestRecord, arriving: tuple[Grant, ...]
) -> None:
    """Judge what a request newly takes, and debit its pools and groups."""
    spec = new.spec
    if arriving and not is_whole(spec, new.grants):
        raise NoFit("the set is not whole")
    if new.awaited:
        raise NoFit("it waits for other requests")
    if not plan.adopts and (taken := [*arriving, *growing(old, new)] if old else arriving):
        if plan.config != view.rules.config or spec.tenant != plan.tenant:
            raise NoFit("a quota or a policy has changed")
        if view.calendar:
            check_calendar(view.calendar, view.hosts, new, taken)
        if view.rules.reservation:
            _check_reservation(plan, view.rules, old, new, taken)
    if spec.plain:
        return
    if arriving and not plan.adopts:
        if any(move.pools_once for move in new.moves):  # The targets have to reach the pools that they keep, too.
            arriving = tuple(move.target for move in new.moves)
        staying = _staying(new, arriving)
        standing = [_standing(plan, view, effects, spec, rule, staying) for rule in spec.constraints]
        for violation in violations(spec, arriving, view.hosts, view.pools, standing, plan.counted):
            raise NoFit(violation)
        if any(rule.size for rule in spec.constraints):
            after = arrived(new, new.moves) if new.moves else new
            for violation in split_segments(spec, old.grants if old else (), after.grants, view.hosts):
                raise NoFit(violation)
    if spec.shares_records:
        _book_shared(view, effects, new, 1)


def growing(old: RequestRecord, new: RequestRecord) -> Iterator[Grant]:
    """The grants of members that ask for more than they did."""
    for grant in new.debits if old.spec.members != new.spec.members else ():
        before, after = old.spec.members[grant.member].resources, new.spec.members[grant.member].resources
        if any(amount > before.get(resource, 0) for resource, amount in after.items()):
            yield grant


def _staying(record: RequestRecord, arriving: Sequence[Grant]) -> list[Grant]:
    """The request's other instances, where they will be once its move has ended."""
    if arriving is record.grants:
        return []
    others = by_host_and_member(_settled(record)) - by_host_and_member(arriving)
    return [Grant(host, member, count) for (host, member), count in others.items()]


def _settled(record: RequestRecord) -> tuple[Grant, ...]:
    return (arrived(record, record.moves) if record.moves else record).debits


def _check_reservation(
    plan: Plan, rules: Rules, old: RequestRecord | None, new: RequestRecord, taken: Sequence[Grant]
) -> None:
    if plan.ignores_reservation or plan.spare_of == rules.reservation:
        return
    if (reservation := rules.binding(new.spec, plan.starts_at)) is None:
        return
    had = old.spec.demand if old else {}
    if any(new.spec.demand.get(resource, 0) > had.get(resource, 0) for resource in reservation.quota):
        raise NoFit("the quota has been reserved")
    if not {grant.host for grant in taken}.isdisjoint(reservation.hosts):
        raise NoFit("the room has been reserved")
    # A move within one pool gives back what it takes.
    before, after = (pool_debits(each.spec, _settled(each)) if each else {} for each in (old, new))
    for name in after.keys() & reservation.pools:
        if any(amount > before.get(name, {}).get(resource, 0) for resource, amount in after[name].items()):
            raise NoFit(f"the pool {name} has been reserved")


def _check_extension(plan: Plan, view: View, change: Change) -> None:
    """Work that ended in time for a reservation or a window must still do so. Such a refusal has `reasons`."""
    _, _, old, new = change
    assert old and new
    if plan.config != view.rules.config:
        raise NoFit("a policy has changed")
    hosts, pools = set(old.hosts), set(pools_of(old.debits))
    shorter = structs.replace(old.spec, priority=new.spec.priority)
    for each in view.rules.reservations:
        shared = hosts.intersection(each.hosts) or pools.intersection(each.pools)
        if shared and each.binds(new.spec, new.started_at) and not each.binds(shorter, old.started_at):
            detail = "its room is reserved for a waiting request, which counts on its end"
            raise NoFit(detail, reasons={RESERVED: len(shared)})
    if view.calendar:
        overlapped = {each.name for each in view.calendar.closed_to(old.spec, old.started_at)}
        check_calendar(view.calendar, view.hosts, new, new.debits, but=overlapped)


def _check_quota(plan: Plan, view: View) -> None:
    if (tree := tenant_tree(view.config)).limited(plan.tenant):
        ticket = plan.ticket.amounts if plan.ticket and plan.ticket.config == view.rules.config else {}
        growth = quota_growth(plan, tree, specs_of(view.hosts))
        if any(amount > ticket.get(resource, 0) for resource, amount in growth.items()):
            raise NeedsCoordinator(f"no ticket covers it under the quota of tenant {plan.tenant}")


def _check_pools(view: View, effects: Effects) -> None:
    """A pool that was shrunk below its use may stay as full as it is."""
    for name, pool in effects.pools.items():
        before = view.pools[name]
        for resource, used in pool.used.items():
            if used > max(before.spec.resources.get(resource, 0), before.used.get(resource, 0)):
                raise NoFit(f"pool {name} has no room")


def _credit_shared(view: View, effects: Effects, record: RequestRecord) -> None:
    try:
        _book_shared(view, effects, record, -1)
    except (NoFit, GroupConflict) as error:
        raise Conflicted("the request has been released, and its pool or group has gone") from error


def _book_shared(view: View, effects: Effects, record: RequestRecord, sign: int) -> None:
    spec, grants = record.spec, record.debits
    effects.pools |= book_pools({**view.pools, **effects.pools}, spec, grants, sign, checked=False)
    for key, constraint in groups_in(spec).items():
        group = effects.groups.get(key, view.groups.get(key))
        rule = rule_of(constraint, group.rule if group else None)
        recounted = _recounted(view, spec, constraint, grants, sign)
        size = (group.size if group else 0) + sum(sum(each.sides) for each in recounted)
        effects.groups[key] = Group(rule, size) if size else None
        effects.counts.setdefault(key, []).extend(recounted)


def _recounted(view: View, spec: RequestSpec, rule: Constraint, grants: Sequence[Grant], sign: int) -> list[Recounted]:
    by_host = sides_by_host(spec, rule, grants, sign)
    return [Recounted(name, view.hosts[name].spec.label(rule.by), sides) for name, sides in by_host.items()]


def _leaving_too(plan: Plan, view: View, spec: RequestSpec, group: str) -> Iterator[Recounted]:
    """The places that the group's other requests leave in this plan, as far as it still counts them."""
    is_booked = True
    for key, _, old, new in plan.changes:
        is_booked &= key != spec.key
        if key == spec.key or not (old and new and new.debits) or (is_booked and not new.moves):
            continue
        if rule := groups_in(old.spec).get(group):
            left = by_host_and_member(old.debits) - by_host_and_member(_settled(new))
            yield from _recounted(view, old.spec, rule, [Grant(*place, count) for place, count in left.items()], -1)


def _standing(
    plan: Plan, view: View, effects: Effects, spec: RequestSpec, rule: Constraint, staying: Sequence[Grant]
) -> Sequence[Mapping[str, int]]:
    """By side, what the rule binds already: the group as the plan leaves it so far, and the instances that stay."""
    sides: Sequence[dict[str, int]] = {}, {}
    changes = _recounted(view, spec, rule, staying, 1) if staying else []
    if rule.group:
        key = request_key(spec.tenant, rule.group)
        if group := effects.groups.get(key, view.groups.get(key)):
            rule_of(rule, group.rule)
            sides = view.counts[key].standing.ours, view.counts[key].standing.others
            changes += effects.counts.get(key, ())
            changes += _leaving_too(plan, view, spec, key) if rule.type == "together" else ()
    if not changes:
        return sides
    changed = [ChainMap({}, side) for side in sides]
    for _, value, amounts in changes:
        for counts, amount in zip(changed, amounts, strict=True):
            if value is not None:
                counts[value] = counts.get(value, 0) + amount
    return changed
