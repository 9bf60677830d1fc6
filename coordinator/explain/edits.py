"""Requests that differ from a given one, each still valid."""

from collections.abc import Collection, Iterable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from scheduler.requests import Constraint, Member, RequestSpec


class Trial(Struct, frozen=True):
    """What a dry run is asked: this request, if these hosts were uncordoned."""

    spec: RequestSpec
    uncordoned: tuple[str, ...] = ()


def with_member(spec: RequestSpec, name: str, **changes: Any) -> RequestSpec:
    return replace(
        spec, members=tuple(replace(each, **changes) if each.name == name else each for each in spec.members)
    )


def member_named(spec: RequestSpec, name: str) -> Member:
    return next(member for member in spec.members if member.name == name)


def part_of(spec: RequestSpec, members: Collection[str], constraints: Iterable[Constraint]) -> RequestSpec:
    """Only these members, under as much of these constraints as binds them."""
    narrowed = (_narrowed(constraint, members) for constraint in constraints)
    return replace(
        spec,
        members=tuple(member for member in spec.members if member.name in members),
        constraints=tuple(dict.fromkeys(filter(None, narrowed))),
    )


def without_wishes(spec: RequestSpec) -> RequestSpec:
    """It fits exactly when `spec` does, and is decided sooner."""
    return replace(
        spec,
        members=tuple(replace(member, prefer=(), image="") for member in spec.members),
        constraints=tuple(constraint for constraint in spec.constraints if not constraint.soft),
    )


def copies_of(spec: RequestSpec, copies: int) -> RequestSpec:
    """One request that fits exactly when so many like `spec` do. Each keeps its own rules, and all share a group's."""
    own = [constraint for constraint in spec.constraints if not constraint.group]
    if not own or copies == 1:
        return replace(spec, members=tuple(replace(member, count=member.count * copies) for member in spec.members))
    names = [member.name for member in spec.members]

    def in_copies(members: Iterable[str], numbers: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted(f"{name}:{number}" for number in numbers for name in members))

    constraints = [
        replace(each, between=in_copies(each.between, [copy]))
        if each.between
        else replace(each, members=in_copies(each.members or names, [copy]))
        for each in own
        for copy in range(copies)
    ]
    constraints += [
        replace(each, members=in_copies(each.members, range(copies))) for each in spec.constraints if each.group
    ]
    members = (replace(each, name=f"{each.name}:{copy}") for copy in range(copies) for each in spec.members)
    return replace(spec, members=tuple(members), constraints=tuple(constraints))


def most_copies(spec: RequestSpec, instances: int, members: int) -> int:
    """How many `copies_of` can put into one request of that size."""
    own = [constraint for constraint in spec.constraints if not constraint.group]
    if not own:
        return instances // spec.instances
    if any(constraint.group and constraint.between for constraint in spec.constraints):
        return 1  # A side of `between` is one member, and the copies' members have names of their own.
    return max(min(instances // spec.instances, members // max(len(spec.members), len(own))), 1)


def _narrowed(constraint: Constraint, members: Collection[str]) -> Constraint | None:
    if constraint.between:
        present = sum(name in members for name in constraint.between)
        return constraint if present >= (1 if constraint.group else 2) else None
    if not constraint.members:
        return constraint
    kept = tuple(name for name in constraint.members if name in members)
    return replace(constraint, members=kept) if kept else None
