"""A snapshot: hosts, pools and groups as plain data, on which a change can be tried and undone. It does no I/O."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from msgspec import structs

from scheduler.model.booking import added
from scheduler.model.errors import GroupConflict, NoFit
from scheduler.model.groups import GroupCounts, Sides, Standing, groups_in, rule_of, sides_by_host
from scheduler.model.hosts import Host, Usage
from scheduler.model.pools import Pool, book_pools
from scheduler.model.requests import Constraint, Grant, RequestRecord, RequestSpec, request_key
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.table import HostTable

NO_POLICIES = PolicyResult()


class Snapshot:
    """Of the whole cluster; or of one shard's hosts, and then without pools and groups."""

    def __init__(self, shard: HostTable | None = None) -> None:
        self.table = shard or HostTable()
        self.whole = shard is None
        self.pools: dict[str, Pool] = {}
        self.groups: dict[str, GroupCounts] = {}
        """By tenant and name."""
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
        for name in self.pools.keys() & set(names):
            self.set_pool(Pool(self.pools[name].spec, self.pools[name].spec.resources))

    def drop_group(self, key: str) -> None:
        if key in self.groups:
            self._undo.append(partial(self.groups.__setitem__, key, self.groups.pop(key)))

    def placement_context(self, spec: RequestSpec, policy_result: PolicyResult = NO_POLICIES) -> PlacementContext:
        """Good until the snapshot next changes. Raises `GroupConflict` if a group stands with another rule."""
        if not spec.shares_records:
            return PlacementContext(policy_result=policy_result)
        wanted = {resource for member in spec.members for resource in member.shared}
        pools = [self.pools[name] for name in sorted(self.pools)] if wanted else []
        standing = [self._group(spec, rule).standing if rule.group else Standing() for rule in spec.constraints]
        return PlacementContext(
            standing, [each for each in pools if wanted & each.spec.resources.keys()], (), policy_result
        )

    def _group(self, spec: RequestSpec, constraint: Constraint) -> GroupCounts:
        group = self.groups.get(request_key(spec.tenant, constraint.group))
        rule = rule_of(constraint, group.rule if group else None)
        return group or GroupCounts(rule)

    def _count(self, key: str, group: GroupCounts, name: str, change: Sides) -> None:
        host = self.table.hosts.get(name)
        group.add(name, host.spec.label(group.rule.by) if host else None, change)
        if group.hosts:
            self.groups[key] = group
        else:
            self.groups.pop(key, None)
