"""Groups, which make one constraint bind the instances of several requests.

Invariant: a transaction that changes where a group's instances are also writes the group's record. So counts that were
taken from the requests stay true for as long as that record keeps its version, and need not be stored.
"""

from collections.abc import Iterable

from msgspec import Struct, structs

from scheduler.model.errors import GroupConflict
from scheduler.model.requests import Constraint, Grant, RequestSpec, request_key

Sides = tuple[int, int]
"""Instances on each side of a constraint. Only `between` has a second."""


class Group(Struct, frozen=True, omit_defaults=True):
    """The stored record. Like a request's, it leaves a tombstone when it ends."""

    rule: Constraint
    instances: int = 0
    hosts: dict[str, int] = {}
    other_hosts: dict[str, int] = {}
    """Format 1 stored the instances by side and host instead."""

    @property
    def size(self) -> int:
        return self.instances + sum(self.hosts.values()) + sum(self.other_hosts.values())


class Standing(Struct, frozen=True):
    """The instances that a constraint already binds, by side and by value of its label. No count is 0."""

    ours: dict[str, int] = {}
    others: dict[str, int] = {}
    paths: tuple[tuple[str, ...], ...] = ()
    """For a rule with levels: the innermost domains that have any."""

    def copy(self) -> "Standing":
        return Standing(dict(self.ours), dict(self.others), self.paths)


class GroupCounts:
    """A group's instances by host and by label value. A change costs the same however large the group is."""

    def __init__(self, rule: Constraint) -> None:
        self.rule = rule
        self.standing = Standing()
        self.hosts: dict[str, tuple[str | None, Sides]] = {}
        """Each with the value that its instances are counted under."""

    def add(self, host: str, value: str | None, change: Sides) -> None:
        """`value` is the host's label now. Instances that are there already are counted under it too."""
        former, (ours, others) = self.hosts.pop(host, (None, (0, 0)))
        if former != value:
            self._count(former, -ours, -others)
            self._count(value, ours, others)
        ours, others = ours + change[0], others + change[1]
        self._count(value, *change)
        if ours or others:
            self.hosts[host] = value, (ours, others)

    def copy(self) -> "GroupCounts":
        copy = GroupCounts(self.rule)
        copy.standing, copy.hosts = self.standing.copy(), dict(self.hosts)
        return copy

    def _count(self, value: str | None, ours: int, others: int) -> None:
        if value is not None and ours:
            _add(self.standing.ours, value, ours)
        if value is not None and others:
            _add(self.standing.others, value, others)


def _add(counts: dict[str, int], value: str, amount: int) -> None:
    if total := counts.get(value, 0) + amount:
        counts[value] = total
    else:
        del counts[value]


def groups_in(spec: RequestSpec) -> dict[str, Constraint]:
    """The request's constraints that name a group, by the group's key: its tenant and name."""
    return {request_key(spec.tenant, each.group): each for each in spec.constraints if each.group}


def rule_of(constraint: Constraint, standing: Constraint | None = None) -> Constraint:
    """The constraint without its members, which each request names for itself. It must be the `standing` rule."""
    rule = structs.replace(constraint, members=()) if constraint.members else constraint
    if standing not in (None, rule):
        assert standing
        raise GroupConflict(f"the group {constraint.group} stands with another rule: {standing.describe()}")
    return rule


def sides_by_host(
    spec: RequestSpec, constraint: Constraint, grants: Iterable[Grant], sign: int = 1
) -> dict[str, Sides]:
    """How many of the instances that the constraint binds each host has."""
    ours, others = spec.sides(constraint)
    found: dict[str, Sides] = {}
    for grant in grants:
        if grant.member in ours or grant.member in others:
            first, second = found.get(grant.host, (0, 0))
            count = sign * grant.count
            found[grant.host] = (first + count, second) if grant.member in ours else (first, second + count)
    return found
