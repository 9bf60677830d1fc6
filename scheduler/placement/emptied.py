"""The room that a `together` would have if every host were empty. It is never counted too low, so "no" is a proof."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Constraint, RequestSpec
from scheduler.placement import fit
from scheduler.placement.constraints import ConstraintMasks
from scheduler.placement.domains import fewest_count
from scheduler.placement.table import Counts, Scores
from scheduler.solver.solution import ROUNDING

EmptyRoom = dict[str, list[float]]
"""By value: the instances that fit of each member that the rule binds, then the capacity of each of their resources."""


def room_if_empty(masks: ConstraintMasks, number: int) -> EmptyRoom | None:
    """Of one shard's hosts. None if they alone may be enough."""
    spec, rule = masks.spec, masks.spec.constraints[number]
    names, room = masks.values(rule.by), _room(masks, number, masks.codes(rule.by))[1:]
    if _may_hold(spec, rule, room):
        return None
    useful = np.flatnonzero(room.any(axis=1))
    return {str(names[code + 1]): row for code, row in zip(useful.tolist(), room[useful].tolist(), strict=True)}


def never_held(spec: RequestSpec, rule: Constraint, by_shard: Sequence[EmptyRoom | None]) -> str:
    """Why no release could let the rule be met; empty if one might."""
    rooms: dict[str, Scores] = {}
    for shard in by_shard:
        if shard is None:
            return ""
        for value, row in shard.items():
            rooms[value] = np.add(rooms.get(value, 0.0), row)
    if not rooms or _may_hold(spec, rule, room := np.array(list(rooms.values()))):
        return ""
    members = spec.sides(rule)[0]
    count = sum(spec.members[index].count for index in members)
    if rule.size:
        cause = f"there would be no room for {count // rule.size} segments"
    else:
        cause = f"no {rule.by} could hold {count} instances"
        cause += f"; the largest holds {room[:, 0].max():.0f}" * (len(members) == 1)
    return f"the constraint '{rule.describe()}' is impossible: even if all hosts were empty, {cause}"


def fewest_if_empty(masks: ConstraintMasks, number: int, domains: Counts) -> int:
    """How many of these domains, given for each row, the rule's instances would take at least."""
    spec, members = masks.spec, masks.sides[number][0]
    needs = [*(spec.members[index].count for index in members), *_needs(spec, members).values()]
    columns = zip(_room(masks, number, domains).T, needs, strict=True)
    return max(fewest_count(room * ROUNDING, needed) for room, needed in columns)


def _room(masks: ConstraintMasks, number: int, codes: NDArray[Any]) -> Scores:
    """A row for each code, as in `EmptyRoom`."""
    table, spec, members = masks.table, masks.spec, masks.sides[number][0]
    columns, usable = [], np.zeros_like(table.present)
    for index in members:
        member, rules = spec.members[index], (spec.constraints[each] for each in masks.rules_of(index))
        apart = (r.limit for r in rules if (r.type, r.by, r.soft, r.between) == ("apart", HOST_LABEL, False, ()))
        slots = fit.possible(table, member) * np.int64(1 if member.exclusive else min(apart, default=member.count))
        for resource, amount in member.resources.items() if slots.any() else ():
            np.minimum(slots, table.columns[resource].capacity // amount, out=slots)
        columns.append(np.bincount(codes, slots))
        usable |= slots > 0
    for resource in _needs(spec, members):
        column = table.columns.get(resource)
        columns.append(np.bincount(codes, usable * (column.capacity if column else 0)))
    return np.stack(columns, axis=1).astype(np.float64)


def _needs(spec: RequestSpec, members: Sequence[int]) -> Mapping[str, float]:
    needs: dict[str, float] = {}
    for member in (spec.members[index] for index in members):
        for resource, amount in member.resources.items():
            needs[resource] = needs.get(resource, 0.0) + amount * member.count
    return needs


def _may_hold(spec: RequestSpec, rule: Constraint, room: Scores) -> bool:
    members = spec.sides(rule)[0]
    counts = [spec.members[index].count for index in members]
    if rule.size:
        return bool(((room[:, : len(counts)] // rule.size * rule.size).sum(axis=0) >= counts).all())
    return bool((room * ROUNDING >= [*counts, *_needs(spec, members).values()]).all(axis=1).any())
