"""Records that requests on any shard draw on: pools, and the groups that make a rule span requests.

Each is written in the same transaction as the request. Like a request's, a record that ends leaves a tombstone.
"""

from collections import Counter
from collections.abc import Mapping

from msgspec import Struct, msgpack, structs

from scheduler.amounts import Amounts
from scheduler.errors import GroupConflict, NoFit
from scheduler.requests import Constraint, Grant, RequestSpec, request_key
from scheduler.selectors import Selector


class PoolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    resources: Amounts
    where: Selector = ()


class Pool(Struct, frozen=True, omit_defaults=True):
    spec: PoolSpec
    used: Amounts = {}

    def free(self, resource: str) -> int:
        return max(self.spec.resources.get(resource, 0) - self.used.get(resource, 0), 0)

    def largest_bytes(self) -> int:
        """The size of this record however much is used, until it is described anew."""
        fullest = dict.fromkeys([*self.spec.resources, *self.used], 2**62)
        return len(msgpack.encode(Pool(self.spec, fullest)))


class Group(Struct, frozen=True, omit_defaults=True):
    """Instances are counted by host, not by value, so that the rule still holds after a host is relabelled."""

    rule: Constraint
    """Without its members, which each request names for itself."""
    hosts: dict[str, int] = {}
    other_hosts: dict[str, int] = {}
    """The second side of `between`."""


def pool_debits(spec: RequestSpec, grants: tuple[Grant, ...]) -> dict[str, Amounts]:
    debits: dict[str, Amounts] = {}
    for grant in grants:
        shared = spec.members[grant.member].shared
        for names in grant.pools:
            for name, (resource, amount) in zip(names, shared.items(), strict=True):
                amounts = debits.setdefault(name, {})
                amounts[resource] = amounts.get(resource, 0) + amount
    return debits


def book_pools(
    pools: Mapping[str, Pool], spec: RequestSpec, grants: tuple[Grant, ...], sign: int, *, checked: bool = True
) -> dict[str, Pool]:
    """The pools that the grants touch, debited (1) or credited (-1). Raises `NoFit` for a debit that does not fit."""
    changed = {}
    for name, amounts in pool_debits(spec, grants).items():
        pool = pools.get(name)
        if pool is None or (checked and sign > 0 and any(amounts[each] > pool.free(each) for each in amounts)):
            raise NoFit(f"pool {name} has no room")
        changed[name] = Pool(pool.spec, _summed(pool.used, amounts, sign))
    return changed


def book_groups(
    groups: Mapping[str, Group], spec: RequestSpec, grants: tuple[Grant, ...], sign: int
) -> dict[str, Group | None]:
    """The request's groups by name, with its instances added (1) or taken off (-1). None for one that is left empty."""
    changed: dict[str, Group | None] = {}
    for constraint in spec.constraints:
        if constraint.group:
            group = standing_group(groups, constraint)
            ours, others = (_by_host(grants, side) for side in spec.sides(constraint))
            group = Group(group.rule, _summed(group.hosts, ours, sign), _summed(group.other_hosts, others, sign))
            changed[constraint.group] = group if group.hosts or group.other_hosts else None
    return changed


def group_keys(spec: RequestSpec) -> dict[str, str]:
    return {each.group: request_key(spec.tenant, each.group) for each in spec.constraints if each.group}


def groups_of(by_key: Mapping[str, Group], spec: RequestSpec) -> dict[str, Group]:
    """Those of the request's groups that stand, by name."""
    return {name: by_key[key] for name, key in group_keys(spec).items() if key in by_key}


def standing_group(groups: Mapping[str, Group], constraint: Constraint) -> Group:
    """The group that a constraint names, which is empty if it is new."""
    rule = structs.replace(constraint, members=())
    group = groups.get(constraint.group, Group(rule))
    if group.rule != rule:
        raise GroupConflict(f"the group {constraint.group} stands with another rule: {group.rule.describe()}")
    return group


def _by_host(grants: tuple[Grant, ...], members: tuple[int, ...]) -> Counter[str]:
    counts = Counter[str]()
    for grant in grants:
        if grant.member in members:
            counts[grant.host] += grant.count
    return counts


def _summed(counts: Mapping[str, int], change: Mapping[str, int], sign: int) -> dict[str, int]:
    totals = {key: counts.get(key, 0) + sign * change.get(key, 0) for key in sorted({*counts, *change})}
    return {key: total for key, total in totals.items() if total}
