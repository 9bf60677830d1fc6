"""The ways in which a request can ask for less. Each knob has settings, from the loosest to the nearest."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from coordinator.explain import ladders
from coordinator.explain.edits import Trial, member_named, part_of, with_member
from coordinator.explain.phrases import exact_text, for_member, listed, quoted
from scheduler import limits
from scheduler.amounts import GPU, GPU_MEMORY, WHOLE, above_zero
from scheduler.requests import Constraint, Member, RequestSpec
from scheduler.selectors import Requirement, selector_text
from scheduler.stepping import capped, phases_of

Edit = Callable[[RequestSpec, int], RequestSpec]

_DROP = -1

# How large a change seems, where 1 is giving up all of something. These only put suggestions in order.
_LOOSER_RULE, _DROPPED_RULE, _DROPPED_MEMBER = 0.3, 0.5, 1.0


@dataclass(frozen=True)
class Knob:
    kind: str
    settings: Sequence[int]
    edit: Edit
    clause: Callable[[int], str]
    """Completes "fits ..."."""
    size: Callable[[int], float]

    def turned(self, trial: Trial, setting: int) -> Trial:
        return Trial(self.edit(trial.spec, setting), trial.uncordoned)


def rule_knobs(spec: RequestSpec, member: Member) -> Iterator[Knob]:
    for term in member.where:
        yield _where(spec, member, term)
    if member.cells:
        yield _cells(spec, member)


def amount_knobs(spec: RequestSpec, member: Member) -> Iterator[Knob]:
    for resource in member.resources:
        yield _amount(spec, member, "resources", resource)
    for resource in member.shared:
        yield _amount(spec, member, "shared", resource)


def count_knob(spec: RequestSpec, member: Member) -> Knob:
    return Knob(
        "count",
        range(1, member.count),
        lambda spec, count: with_member(spec, member.name, count=count),
        lambda count: f"with {count:,} of {member.count:,} {member.name if len(spec.members) > 1 else 'instances'}",
        lambda count: 1 - count / member.count,
    )


def scale_knob(members: Sequence[Member]) -> Knob:
    """Fewer of each of these members, in proportion. A setting is the count of the largest."""
    largest = max(member.count for member in members)

    def counts(setting: int) -> dict[str, int]:
        return {member.name: -(-member.count * setting // largest) for member in members}

    def scaled(spec: RequestSpec, setting: int) -> RequestSpec:
        new = counts(setting)
        return replace(
            spec, members=tuple(replace(each, count=new.get(each.name, each.count)) for each in spec.members)
        )

    def clause(setting: int) -> str:
        new = counts(setting)
        fewer = (each for each in members if new[each.name] < each.count)
        return "with " + listed([f"{new[each.name]:,} of {each.count:,} {each.name}" for each in fewer])

    return Knob("count", range(1, largest), scaled, clause, lambda count: 1 - count / largest)


def member_knob(spec: RequestSpec, member: Member) -> Knob:
    others = {each.name for each in spec.members} - {member.name}
    return Knob(
        "member",
        [0] if others else [],
        lambda spec, _: part_of(spec, others, spec.constraints),
        lambda _: f"without the member {member.name}",
        lambda _: _DROPPED_MEMBER,
    )


def constraint_knob(spec: RequestSpec, constraint: Constraint) -> Knob:
    """A setting is the new limit, or `_DROP`."""
    bound = sum(spec.members[index].count for index in spec.sides(constraint)[0])
    has_limit = constraint.type != "together" and not constraint.between
    field = "max" if constraint.type == "apart" else "max_skew"

    rule = quoted(replace(constraint, limit=1))

    def edit(spec: RequestSpec, limit: int) -> RequestSpec:
        changed = (replace(each, limit=limit) if each == constraint else each for each in spec.constraints)
        return replace(spec, constraints=tuple(each for each in changed if each.limit != _DROP))

    def clause(limit: int) -> str:
        return (
            f"without {quoted(constraint)}"
            if limit == _DROP
            else f"with {field} {limit} instead of {constraint.limit} in {rule}"
        )

    settings = [_DROP, *range(bound - 1, constraint.limit, -1)] if has_limit else [_DROP]
    return Knob("constraint", settings, edit, clause, lambda limit: _DROPPED_RULE if limit == _DROP else _LOOSER_RULE)


def _where(spec: RequestSpec, member: Member, term: Requirement) -> Knob:
    def edit(spec: RequestSpec, _: int) -> RequestSpec:
        kept = tuple(each for each in member_named(spec, member.name).where if each != term)
        return with_member(spec, member.name, where=kept)

    clause = f'without "where {selector_text((term,))}"{for_member(spec, member.name)}'
    return Knob("where", [0], edit, lambda _: clause, lambda _: _DROPPED_RULE)


def _cells(spec: RequestSpec, member: Member) -> Knob:
    wider, whose = 2 * member.cells, for_member(spec, member.name)
    uneven = any(phase.resources.get(GPU, 0) % (wider * WHOLE) for phase in phases_of(member))
    return Knob(
        "cells",
        [0] if wider > limits.CELLS or uneven else [0, wider],
        lambda spec, cells: with_member(spec, member.name, cells=cells),
        lambda cells: f"across {cells} NUMA cells{whose}" if cells else f'without "cells: {member.cells}"{whose}',
        lambda cells: _LOOSER_RULE if cells else _DROPPED_RULE,
    )


def _amount(spec: RequestSpec, member: Member, field: Literal["resources", "shared"], resource: str) -> Knob:
    asked: int = getattr(member, field)[resource]
    name = resource if field == "resources" else f"shared {resource}"

    def edit(spec: RequestSpec, amount: int) -> RequestSpec:
        amounts = getattr(member_named(spec, member.name), field) | {resource: amount}
        if field == "resources" and not amounts.get(GPU):
            amounts.pop(GPU_MEMORY, None)
        spec = with_member(spec, member.name, **{field: above_zero(amounts)})
        return replace(spec, members=tuple(capped(each) if each.name == member.name else each for each in spec.members))

    def clause(amount: int) -> str:
        change = f"with {name} {exact_text(resource, amount)} instead of {exact_text(resource, asked)}"
        return (change if amount else f"without {name}") + for_member(spec, member.name)

    return Knob(field, ladders.below(resource, asked, member.cells), edit, clause, lambda amount: 1 - amount / asked)
