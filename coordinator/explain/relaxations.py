"""Relaxations: the ways in which a request can ask for less.

Each has candidate values, from the loosest to the nearest. Amounts are round numbers.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec.structs import replace

from coordinator.explain.dry_runs import Trial, member_named, part_of, with_member
from coordinator.explain.phrases import as_size, exact_text, for_member, quoted
from scheduler.model import limits
from scheduler.model.amounts import BYTE_RESOURCES, GPU, GPU_MEMORY, WHOLE, above_zero
from scheduler.model.names import listed
from scheduler.model.phases import capped, phases_of
from scheduler.model.requests import Constraint, Member, RequestSpec
from scheduler.model.selectors import Requirement, selector_text
from scheduler.model.topology import count_step

_MI, _GI, _TI, _PI = 2**20, 2**30, 2**40, 2**50
_SIZES = sorted(
    {number * _MI for number in range(16, 1024)}
    | {eighths * unit // 8 for unit in (_GI, _TI, _PI) for eighths in range(8, 32)}
    | {number * unit for unit in (_GI, _TI) for number in range(1, 4096)}
)
_SIZES_IN_THOUSANDTHS = [size * WHOLE for size in _SIZES]
_THREE_DIGITS = sorted({digits * 10**power for digits in range(1, 1000) for power in range(17)})
_WHOLES = [amount for amount in _THREE_DIGITS if amount % WHOLE == 0]


def below(resource: str, amount: int, cells: int = 0) -> list[int]:
    """0, then ever larger amounts that a request may ask for, all smaller than `amount`."""
    if resource == GPU and amount > WHOLE:
        return list(range(0, amount, WHOLE * max(cells, 1)))
    if resource in BYTE_RESOURCES:
        steps = _SIZES
    elif as_size(resource, amount):
        steps = _SIZES_IN_THOUSANDTHS
    elif resource in ("cpu", GPU) or amount % WHOLE:
        steps = _THREE_DIGITS
    else:
        steps = _WHOLES  # Half an address is no help.
    return [0, *steps[: bisect_left(steps, amount)]]


Edit = Callable[[RequestSpec, int], RequestSpec]

_DROP = -1

# How large a change seems, where 1 is giving up all of something. These only put suggestions in order.
_LOOSER_RULE, _DROPPED_RULE, _DROPPED_MEMBER = 0.3, 0.5, 1.0


@dataclass(frozen=True)
class Relaxation:
    kind: str
    settings: Sequence[int]
    edit: Edit
    clause: Callable[[int], str]
    """Completes "fits ..."."""
    size: Callable[[int], float]

    def turned(self, trial: Trial, setting: int) -> Trial:
        return Trial(self.edit(trial.spec, setting), trial.uncordoned)


def rule_relaxations(spec: RequestSpec, member: Member) -> Iterator[Relaxation]:
    for term in member.where:
        yield _where(spec, member, term)
    if member.cells:
        yield _cells(spec, member)
    if member.exclusive:
        yield _exclusive(spec, member)


def amount_relaxations(spec: RequestSpec, member: Member) -> Iterator[Relaxation]:
    for resource in member.resources:
        yield _amount(spec, member, "resources", resource)
    for resource in member.shared:
        yield _amount(spec, member, "shared", resource)


def count_relaxation(spec: RequestSpec, member: Member) -> Relaxation:
    step = count_step(spec, spec.members.index(member))
    return Relaxation(
        "count",
        range(step, member.count, step),
        lambda spec, count: with_member(spec, member.name, count=count),
        lambda count: f"with {count:,} of {member.count:,} {member.name if len(spec.members) > 1 else 'instances'}",
        lambda count: 1 - count / member.count,
    )


def scale_relaxation(whole: RequestSpec, members: Sequence[Member]) -> Relaxation:
    """Fewer of each of these members, in proportion. A setting is the count of the largest."""
    largest = max(member.count for member in members)
    steps = {member.name: count_step(whole, index) for index, member in enumerate(whole.members)}

    def counts(setting: int) -> dict[str, int]:
        return {
            each.name: -(-each.count * setting // (largest * steps[each.name])) * steps[each.name] for each in members
        }

    def scaled(spec: RequestSpec, setting: int) -> RequestSpec:
        new = counts(setting)
        return replace(
            spec, members=tuple(replace(each, count=new.get(each.name, each.count)) for each in spec.members)
        )

    def clause(setting: int) -> str:
        new = counts(setting)
        fewer = (each for each in members if new[each.name] < each.count)
        return "with " + listed([f"{new[each.name]:,} of {each.count:,} {each.name}" for each in fewer])

    return Relaxation("count", range(1, largest), scaled, clause, lambda count: 1 - count / largest)


def member_relaxation(spec: RequestSpec, member: Member) -> Relaxation:
    others = {each.name for each in spec.members} - {member.name}
    return Relaxation(
        "member",
        [0] if others else [],
        lambda spec, _: part_of(spec, others, spec.constraints),
        lambda _: f"without the member {member.name}",
        lambda _: _DROPPED_MEMBER,
    )


def constraint_relaxation(spec: RequestSpec, constraint: Constraint) -> Relaxation:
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
    return Relaxation(
        "constraint", settings, edit, clause, lambda limit: _DROPPED_RULE if limit == _DROP else _LOOSER_RULE
    )


def _where(spec: RequestSpec, member: Member, term: Requirement) -> Relaxation:
    def edit(spec: RequestSpec, _: int) -> RequestSpec:
        kept = tuple(each for each in member_named(spec, member.name).where if each != term)
        return with_member(spec, member.name, where=kept)

    clause = f'without "where {selector_text((term,))}"{for_member(spec, member.name)}'
    return Relaxation("where", [0], edit, lambda _: clause, lambda _: _DROPPED_RULE)


def _cells(spec: RequestSpec, member: Member) -> Relaxation:
    wider, whose = 2 * member.cells, for_member(spec, member.name)
    uneven = any(phase.resources.get(GPU, 0) % (wider * WHOLE) for phase in phases_of(member))
    return Relaxation(
        "cells",
        [0] if wider > limits.CELLS or uneven else [0, wider],
        lambda spec, cells: with_member(spec, member.name, cells=cells),
        lambda cells: f"across {cells} NUMA cells{whose}" if cells else f'without "cells: {member.cells}"{whose}',
        lambda cells: _LOOSER_RULE if cells else _DROPPED_RULE,
    )


def _exclusive(spec: RequestSpec, member: Member) -> Relaxation:
    clause = f'without "exclusive"{for_member(spec, member.name)}'
    return Relaxation(
        "exclusive",
        [0],
        lambda spec, _: with_member(spec, member.name, exclusive=False),
        lambda _: clause,
        lambda _: _DROPPED_RULE,
    )


def _amount(spec: RequestSpec, member: Member, field: Literal["resources", "shared"], resource: str) -> Relaxation:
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

    return Relaxation(field, below(resource, asked, member.cells), edit, clause, lambda amount: 1 - amount / asked)
