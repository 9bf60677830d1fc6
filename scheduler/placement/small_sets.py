"""Place a small request under its constraints and wishes, a few whole-column operations for each instance.

Invariant: what it finds keeps every rule, and no other placement on the snapshot meets the wishes better. It never
backtracks, so a miss proves nothing.
"""

import numpy as np
from msgspec import structs

from scheduler.model import limits
from scheduler.model.booking import added
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.pools import Pool, book_pools
from scheduler.model.requests import Constraint, Grant, Member, RequestSpec
from scheduler.placement import fit, kernel
from scheduler.placement.admission import admitted
from scheduler.placement.policy_result import PolicyMask
from scheduler.placement.snapshot import Snapshot
from scheduler.placement.table import Mask

_MOST_STEPS = 32
_MOST_RULES = 8


def is_small(spec: RequestSpec) -> bool:
    """A soft `apart` is tried as a hard one. Other soft rules, and segments, are left to later stages."""
    rules = spec.constraints
    if len(rules) > _MOST_RULES or any(each.size or (each.soft and each.type != "apart") for each in rules):
        return False
    one_by_one = spec.shares_records or any(_counts_each(each) for each in spec.constraints)
    return (spec.instances if one_by_one else len(spec.members)) <= _MOST_STEPS


def suits_a_shard(spec: RequestSpec) -> bool:
    """Whether a placement on one shard's hosts can be known to be as good as any in the cluster."""
    if spec.plain:
        return True
    return not spec.shares_records and all(each.type != "spread" for each in spec.constraints) and is_small(spec)


def place_small(
    snapshot: Snapshot, spec: RequestSpec, allowed: Mask | None, policy_mask: PolicyMask | None
) -> tuple[Grant, ...] | None:
    """For a request that `is_small`. Raises `GroupConflict`. The snapshot is left as it was."""
    if policy_mask and policy_mask.scores and (spec.instances > 1 or spec.members[0].image or not snapshot.whole):
        return None
    table = snapshot.table
    allowed = admitted(table, spec, allowed)
    allowed = table.present if allowed is None else allowed
    with snapshot.trial():
        return _Attempt(snapshot, spec, allowed, policy_mask).run()


def _counts_each(rule: Constraint) -> bool:
    return rule.type != "together" and not rule.between


class _Rule:
    """One constraint, with the instances on each of its sides by the code of its label's value."""

    def __init__(self, snapshot: Snapshot, spec: RequestSpec, rule: Constraint) -> None:
        self.rule = rule
        self.sides = spec.sides(rule)
        self.codes = snapshot.table.labels.codes(rule.by)
        self.heights = snapshot.heights(spec, rule)
        self.counted = snapshot.counted(spec, rule) if rule.type == "spread" else None

    def open_hosts(self, member: int) -> Mask:
        """Those where the member's next instance keeps the rule."""
        ours, others = self.heights
        if self.rule.between:
            is_open = (others if member in self.sides[0] else ours) == 0
        elif self.counted is not None:
            is_open = ours < self.rule.limit + (ours[self.counted].min() if len(self.counted) else 0)
        elif self.rule.type == "apart":
            is_open = ours < self.rule.limit
        else:
            is_open = ours > 0 if ours.any() else np.ones(len(ours), np.bool_)
        is_open[0] = False
        hosts: Mask = is_open.take(self.codes)
        return hosts

    def add(self, member: int, row: int, count: int) -> None:
        self.heights = self.heights.copy()  # The snapshot's own, until now.
        self.heights[int(member not in self.sides[0]), self.codes[row]] += count


class _Attempt:
    """One greedy attempt to place a small request, an instance at a time."""

    def __init__(self, snapshot: Snapshot, spec: RequestSpec, allowed: Mask, policy_mask: PolicyMask | None) -> None:
        self._snapshot, self._table = snapshot, snapshot.table
        self._spec, self._allowed, self._policy_mask = spec, allowed, policy_mask
        self._rules = [_Rule(snapshot, spec, rule) for rule in spec.constraints]
        self._pools = snapshot.pools_for(spec)
        self._grants: dict[tuple[str, int], Grant] = {}
        self._left = spec.instances

    def run(self) -> tuple[Grant, ...] | None:
        for index in kernel.largest_first(self._table, self._spec) if len(self._spec.members) > 1 else (0,):
            member = self._spec.members[index]
            rules = [each for each in self._rules if index in each.sides[0] or index in each.sides[1]]
            step = 1 if member.shared or any(_counts_each(each.rule) for each in rules) else member.count
            for _ in range(member.count // step):
                if not self._place(index, step, rules):
                    return None
        return tuple(self._grants.values())

    def _place(self, index: int, count: int, rules: list[_Rule]) -> bool:
        member, hosts = self._spec.members[index], self._allowed
        for each in rules:
            hosts = hosts & each.open_hosts(index)
        for resource, amount in member.shared.items():
            hosts = hosts & self._reaching([pool for pool in self._pools.values() if pool.free(resource) >= amount])
        hosts = self._as_wished(index, hosts)
        for each in rules:
            if each.rule.type == "together" and self._spec.instances > 1 and not self._has_begun(each):
                hosts = self._within_one_value(index, each, rules, hosts)
        grants = self._choose(index, count, hosts)
        for grant in grants or ():
            self._take(grant, rules)
        return grants is not None

    def _as_wished(self, index: int, hosts: Mask) -> Mask:
        member, labels = self._spec.members[index], self._table.labels
        if not (member.prefer or member.image):
            return hosts
        wished = hosts & labels.matching(member.prefer) if member.prefer else hosts
        wished = wished & labels.having_image(member.image) if member.image else wished
        alone = self._snapshot.whole and self._spec.instances == 1 and not any(r.soft for r in self._spec.constraints)
        if not alone or ((fitting := self._fitting(index, hosts)) & wished).any() or not fitting.any():
            return wished
        # No host meets them all, and for one instance the next best is plain to see.
        missed = sum((~labels.matching((term,)) for term in member.prefer), np.zeros(len(hosts), np.int64))
        missed = 2 * missed + (~labels.having_image(member.image) if member.image else 0)
        best: Mask = fitting & (missed == missed[fitting].min())
        return best

    def _has_begun(self, rule: _Rule) -> bool:
        return any(member in rule.sides[0] for _, member in self._grants)

    def _within_one_value(self, index: int, together: _Rule, rules: list[_Rule], hosts: Mask) -> Mask:
        """The value of the best host, among those with room for all of the member."""
        member = self._spec.members[index]
        by_host = (each.rule.limit for each in rules if each.rule.by == HOST_LABEL and _counts_each(each.rule))
        slots = fit.slots(self._table, member, self._fitting(index, hosts), min(by_host, default=member.count))
        roomy = np.bincount(together.codes, slots) >= member.count
        first = self._choose(index, 1, hosts & roomy.take(together.codes))
        within: Mask = hosts & (together.codes == (together.codes[self._table.row_of[first[0].host]] if first else -1))
        return within

    def _fitting(self, index: int, hosts: Mask) -> Mask:
        fitting = hosts & fit.fitting(self._table, self._spec.members[index])
        return self._policy_mask.narrowed(index, fitting) if self._policy_mask else fitting

    def _choose(self, index: int, count: int, hosts: Mask) -> tuple[Grant, ...] | None:
        spec = self._spec
        if count != spec.members[index].count:
            members = (
                *spec.members[:index],
                structs.replace(spec.members[index], count=count),
                *spec.members[index + 1 :],
            )
            spec = structs.replace(spec, members=members)
        most_hosts = max(limits.HOSTS_IN_PLACEMENT * count // self._spec.instances, 1)
        return kernel.plan_member(self._table, spec, index, hosts, self._policy_mask, most_hosts)

    def _take(self, grant: Grant, rules: list[_Rule]) -> None:
        member, row = self._spec.members[grant.member], self._table.row_of[grant.host]
        if member.shared:
            grant = structs.replace(grant, pools=(self._pools_at(row, member),))
            self._pools |= book_pools(self._pools, self._spec, (grant,), 1)
        self._left -= grant.count
        if self._left:
            self._snapshot.set_usage(grant.host, added(self._table.hosts[grant.host].usage, member, grant, 1, False))
            for each in rules:
                each.add(grant.member, row, grant.count)
        if same := self._grants.get((grant.host, grant.member)):
            picks = same.devices + grant.devices, same.cells + grant.cells, same.pools + grant.pools
            grant = Grant(grant.host, grant.member, same.count + grant.count, *picks)
        self._grants[grant.host, grant.member] = grant

    def _reaching(self, pools: list[Pool]) -> Mask:
        hosts = np.zeros_like(self._allowed)
        for pool in pools:
            hosts |= self._table.labels.matching(pool.spec.where)
        return hosts

    def _pools_at(self, row: int, member: Member) -> tuple[str, ...]:
        """A pool that few hosts reach is used first, which saves the others for hosts that have no choice."""
        reach = {name: self._table.labels.matching(pool.spec.where) for name, pool in self._pools.items()}
        names = [name for name in reach if reach[name][row]]
        if len(names) > 1:
            names.sort(key=lambda name: np.count_nonzero(reach[name] & self._table.present))
        needs = member.shared.items()
        return tuple(next(n for n in names if self._pools[n].free(resource) >= amount) for resource, amount in needs)
