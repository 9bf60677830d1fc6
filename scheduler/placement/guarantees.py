"""Whose work a guarantee protects, and whose work it may evict. It does no I/O.

Two tenants are compared below their nearest common parent. Invariant: work that may reclaim from a tenant is protected
from that tenant once it runs, and no victim could reclaim at once, but for those of a request's first start. So
requests never evict each other in a loop.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

from scheduler.model.tenants import TenantTree, class_of, resource_of
from scheduler.placement.accounts import Accounts

Counters = Mapping[str, int]


class Cover(IntEnum):
    """The kind of guarantee that some work lies within. One for a class is the stronger, as it has fewer hosts."""

    NONE = 0
    ANY_HOST = 1
    CLASS = 2


_COVERS = tuple(Cover)


class Exposure(IntEnum):
    """What a request may do to the preemptible work of another tenant."""

    PROTECTED = 0
    BY_PRIORITY = 1
    RECLAIMABLE = 2


class _Level(NamedTuple):
    tenant: str
    alone: bool = False
    """For a parent's own work. That is guaranteed what its children are not."""


def is_guaranteed(accounts: Accounts, tenant: str, more: Counters, against: str | None = None) -> bool:
    """Whether so much more is within the tenant's own guarantee, or any that it does not share with `against`."""
    levels = _levels(accounts.tree, tenant)[:1] if against is None else _apart(accounts.tree, tenant, against)
    return _cover(accounts, levels, more, more) > Cover.NONE


def may_reclaim(accounts: Accounts, tenant: str, more: Counters) -> bool:
    """Whether so much more is within its guarantee, or that of a tenant above it."""
    return _cover(accounts, _levels(accounts.tree, tenant), more, more) > Cover.NONE


def exposure(accounts: Accounts, tenant: str, more: Counters, other: str, held: Counters) -> Exposure:
    """Of work of `other` that holds `held`, to a request of `tenant` for `more`. The accounts have only the first."""
    ours, theirs = _apart(accounts.tree, tenant, other), _apart(accounts.tree, other, tenant)
    claim, protection = _cover(accounts, ours, more, more), _cover(accounts, theirs, held, {})
    if protection:
        classes = (counter for level in ours for counter in _guarantee(accounts, level) if class_of(counter))
        outranked = claim > protection and any(counter in held and counter in more for counter in classes)
        return Exposure.RECLAIMABLE if outranked else Exposure.PROTECTED
    borrows = not held.keys().isdisjoint(accounts.tree.guaranteed) or all(_is_above(accounts, each) for each in theirs)
    return Exposure.RECLAIMABLE if claim and borrows else Exposure.BY_PRIORITY


def gives_up_guarantee(accounts: Accounts, tenant: str, more: Counters, other: str, held: Counters) -> bool:
    """Whether a request would replace work that a guarantee of both covers, and not be covered itself.

    A third tenant could then evict it, and its victim reclaim. The accounts have neither of the two.
    """
    shared = _levels(accounts.tree, other)
    for level in _levels(accounts.tree, tenant):
        if _cover(accounts, [level], more, more):
            return False
        if level in shared and _cover(accounts, [level], held, held):
            return True
    return False


def borrowers(accounts: Accounts) -> set[tuple[str, str]]:
    """Each tenant and counter in which it uses more than it is guaranteed, of those that have a guarantee there."""
    return {
        (tenant, counter)
        for tenant, guarantee in accounts.tree.guarantees.items()
        for counter in guarantee
        if accounts.total(tenant, counter) > accounts.guarantee(tenant, counter)
    }


def _levels(tree: TenantTree, tenant: str) -> list[_Level]:
    own = [_Level(tenant, alone=True)] if tenant in tree.children else []
    return [*own, *map(_Level, tree.lineage(tenant))]


@lru_cache(maxsize=4_096)
def _apart(tree: TenantTree, tenant: str, other: str) -> tuple[_Level, ...]:
    shared = _levels(tree, other)
    return tuple(level for level in _levels(tree, tenant) if level not in shared)


def _guarantee(accounts: Accounts, level: _Level) -> Counters:
    tree = accounts.tree
    whole = tree.guarantees.get(level.tenant, {})
    if not level.alone:
        return whole
    given = tree.of_children(level.tenant, tree.guarantees)
    return {counter: amount - given[counter] for counter, amount in whole.items() if amount > given[counter]}


def _spare(accounts: Accounts, level: _Level, guarantee: Counters, counter: str) -> int:
    used = (accounts.own if level.alone else accounts.total)(level.tenant, counter)
    return accounts.in_force(counter, guarantee.get(counter, 0)) - used


def _is_above(accounts: Accounts, level: _Level) -> bool:
    guarantee = _guarantee(accounts, level)
    counters = (each for each in accounts.tree.guaranteed if each in guarantee or not class_of(each))
    return any(_spare(accounts, level, guarantee, counter) < 0 for counter in counters)


def _cover(accounts: Accounts, levels: Sequence[_Level], work: Counters, uncounted: Counters) -> Cover:
    """The best that any of these levels gives the work. `uncounted` is the work if the accounts lack it, else empty."""
    key = *levels, *work.items(), bool(uncounted)
    if key not in accounts.covers:
        accounts.covers[key] = max((_cover_at(accounts, each, work, uncounted) for each in levels), default=Cover.NONE)
    return _COVERS[accounts.covers[key]]


def _cover_at(accounts: Accounts, level: _Level, work: Counters, uncounted: Counters) -> Cover:
    resources = {resource_of(counter) for counter in accounts.tree.guaranteed if work.get(counter)}
    if not (resources and (guarantee := _guarantee(accounts, level))):
        return Cover.NONE
    within = {
        counter: _spare(accounts, level, guarantee, counter) >= uncounted.get(counter, 0)
        for counter in guarantee
        if work.get(counter)
    }
    covers = [_cover_of(resource, work, within) for resource in resources]
    return max(covers) if all(covers) else Cover.NONE


def _cover_of(resource: str, work: Counters, within: Mapping[str, bool]) -> Cover:
    classes = [counter for counter in within if counter != resource and resource_of(counter) == resource]
    if not all(within[counter] for counter in classes):
        return Cover.NONE
    if any(work[counter] >= work[resource] for counter in classes):
        return Cover.CLASS
    return Cover.ANY_HOST if within.get(resource) else Cover.NONE
