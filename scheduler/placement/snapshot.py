"""A snapshot: hosts, pools and groups as plain data, on which a change can be tried and undone. It does no I/O."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec import structs
from numpy.typing import NDArray

from scheduler.model.booking import added
from scheduler.model.errors import GroupConflict, NoFit
from scheduler.model.groups import GroupCounts, Sides, Standing, groups_in, rule_of, sides_by_host
from scheduler.model.hosts import Host, Usage
from scheduler.model.pools import Pool, book_pools
from scheduler.model.requests import Constraint, Grant, RequestRecord, RequestSpec, request_key
from scheduler.model.selectors import Selector
from scheduler.model.topology import labels_in, paths_of
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.table import Counts, HostTable

K = TypeVar("K")
V = TypeVar("V")
Heights = NDArray[np.int32]

NO_POLICIES = PolicyResult()
_MOST_CACHED = 256


class Snapshot:
    """The hosts, pools and groups of the whole cluster; or the hosts of one shard, without pools and groups."""

    def __init__(self, shard: HostTable | None = None) -> None:
        self.table = shard or HostTable()
        self.whole = shard is None
        self.pools: dict[str, Pool] = {}
        self.groups: dict[str, GroupCounts] = {}
        """By tenant and name."""
        self._heights: dict[GroupCounts, Heights] = {}
        self._counted: dict[tuple[str, frozenset[Selector]], Counts] = {}
        self._labels_version = -1
        """That of the two caches above."""
        self._undo: list[Callable[[], object]] = []

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is changed inside is taken back afterwards."""
        mark = self.mark()
        try:
            yield
        finally:
            self.undo(mark)

    def mark(self) -> int:
        return len(self._undo)

    def undo(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def keep(self) -> None:
        """Make the changes so far permanent."""
        self._undo.clear()

    def debit(self, record: RequestRecord) -> None:
        self.book(record.spec, record.debits, 1)

    def credit(self, record: RequestRecord) -> None:
        self.book(record.spec, record.debits, -1)

    def book(self, spec: RequestSpec, grants: tuple[Grant, ...], sign: int) -> None:
        """Nothing is checked, so a host can be taken past its capacity."""
        for grant in grants:
            if host := self.table.hosts.get(grant.host):
                self.set_usage(grant.host, added(host.usage, spec.members[grant.member], grant, sign, False))
        if grants and spec.shares_records:
            with suppress(NoFit):  # The pool was read a moment after the request, and both have gone since.
                for pool in book_pools(self.pools, spec, grants, sign, checked=False).values():
                    self.set_pool(pool)
            with suppress(GroupConflict):
                self.book_groups(spec, grants, sign)

    def book_groups(self, spec: RequestSpec, grants: tuple[Grant, ...], sign: int) -> None:
        """Raises `GroupConflict`, and changes nothing, if a group stands with another rule."""
        groups = [(key, constraint, self._group(spec, constraint)) for key, constraint in groups_in(spec).items()]
        for key, constraint, group in groups:
            for name, (ours, others) in sides_by_host(spec, constraint, grants, sign).items():
                self._undo.append(partial(self._count, key, group, name, (-ours, -others)))
                self._count(key, group, name, (ours, others))

    def relabelled(self, names: Iterable[str]) -> None:
        """Count the groups' instances on these hosts under the labels that they have now."""
        named = set(names)
        for key, group in list(self.groups.items()):
            for name in group.hosts.keys() & named:
                self._count(key, group, name, (0, 0))

    def set_usage(self, name: str, usage: Usage) -> None:
        self.set_host(structs.replace(self.table.hosts[name], usage=usage))

    def set_host(self, host: Host) -> None:
        self._undo.append(partial(self.table.put, self.table.hosts[host.name]))
        self.table.put(host)

    def set_pool(self, pool: Pool) -> None:
        self._undo.append(partial(self.pools.__setitem__, pool.spec.name, self.pools[pool.spec.name]))
        self.pools[pool.spec.name] = pool

    def fill_pools(self, names: Iterable[str]) -> None:
        """Leave these pools no room."""
        for name in self.pools.keys() & names:
            self.set_pool(Pool(self.pools[name].spec, self.pools[name].spec.resources))

    def drop_group(self, key: str) -> None:
        if key in self.groups:
            self._undo.append(partial(self.groups.__setitem__, key, self.groups.pop(key)))

    def placement_context(self, spec: RequestSpec, policy_result: PolicyResult = NO_POLICIES) -> PlacementContext:
        """Good until the snapshot next changes. Raises `GroupConflict` if a group stands with another rule."""
        if not spec.shares_records:
            return PlacementContext(policy_result=policy_result)
        standing = [self._standing(self._group(spec, rule)) if rule.group else Standing() for rule in spec.constraints]
        return PlacementContext(standing, list(self.pools_for(spec).values()), (), policy_result)

    def pools_for(self, spec: RequestSpec) -> dict[str, Pool]:
        """Those with a resource that the request asks for, in name order."""
        wanted = {resource for member in spec.members for resource in member.shared}
        pools = sorted(self.pools.items()) if wanted else ()
        return {name: pool for name, pool in pools if not wanted.isdisjoint(pool.spec.resources)}

    def heights(self, spec: RequestSpec, constraint: Constraint) -> Heights:
        """The instances of the constraint's group, by side and by the label's code. Callers must not change it."""
        group = self._group(spec, constraint) if constraint.group else None
        self._forget_if_relabelled()
        if group in self._heights:
            return self._heights[group]
        heights = np.zeros((2, len(self.table.labels.values(constraint.by))), np.int32)
        if group:
            self._copy_heights(group, heights, [*group.standing.ours, *group.standing.others])
            if group.hosts:  # So that a request's cost does not grow with its group.
                _remember(self._heights, group, heights)
        return heights

    def counted(self, spec: RequestSpec, constraint: Constraint) -> Counts:
        """The codes of the values that a `spread` is measured over."""
        key = constraint.by, frozenset(spec.members[member].where for member in spec.sides(constraint)[0])
        self._forget_if_relabelled()
        if key not in self._counted:
            masks = ConstraintMasks(self.table, spec, PlacementContext())
            _remember(self._counted, key, masks.counted(spec.constraints.index(constraint)))
        return self._counted[key]

    def _standing(self, group: GroupCounts) -> Standing:
        if not group.rule.inner:
            return group.standing
        return structs.replace(group.standing, paths=paths_of(group.rule, group.hosts, labels_in(self.table.hosts)))

    def _forget_if_relabelled(self) -> None:
        if self._labels_version != self.table.labels.version:
            self._heights, self._counted, self._labels_version = {}, {}, self.table.labels.version

    def _copy_heights(self, group: GroupCounts, heights: Heights, values: Iterable[str | None]) -> None:
        column, standing = self.table.labels.columns.get(group.rule.by), group.standing
        for value in values:
            if column and value is not None and (code := column.code_of.get(value)):
                heights[0, code], heights[1, code] = standing.ours.get(value, 0), standing.others.get(value, 0)

    def _group(self, spec: RequestSpec, constraint: Constraint) -> GroupCounts:
        group = self.groups.get(request_key(spec.tenant, constraint.group))
        rule = rule_of(constraint, group.rule if group else None)
        return group or GroupCounts(rule)

    def _count(self, key: str, group: GroupCounts, name: str, change: Sides) -> None:
        host = self.table.hosts.get(name)
        value = host.spec.label(group.rule.by) if host else None
        former = group.hosts[name][0] if name in group.hosts else None
        group.add(name, value, change)
        self._forget_if_relabelled()
        if group in self._heights:
            self._copy_heights(group, self._heights[group], {former, value})
        if group.hosts:
            self.groups[key] = group
        else:
            self.groups.pop(key, None)


def _remember(cache: dict[K, V], key: K, value: V) -> None:
    if len(cache) == _MOST_CACHED:
        del cache[next(iter(cache))]
    cache[key] = value
