"""Offers: the hosts that a shard sends the coordinator for a set, pruned without losing a solution.

Hosts are of one class for a member if no rule or pool that binds it can tell them apart. A set of T instances uses at
most T hosts. So if a class keeps its T best, an instance on any other can move to one that is unused, and no worse.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec import Struct, structs
from numpy.typing import NDArray

from scheduler.model import limits
from scheduler.model.amounts import CELL_RESOURCES
from scheduler.model.hosts import HOST_LABEL
from scheduler.model.requests import Constraint, Member, RequestSpec
from scheduler.placement import fit, kernel
from scheduler.placement.constraints import ConstraintMasks, PlacementContext
from scheduler.placement.emptied import room_if_empty
from scheduler.placement.fit import NO_MASK, FeasibilityMask, Tally
from scheduler.placement.gpu_hosts import GPU_HOST_PENALTY, gpu_hosts, needs_gpus
from scheduler.placement.policy_result import PolicyMask
from scheduler.placement.strategies import lowest
from scheduler.placement.table import Counts, HostTable, Mask, Scores

Column = NDArray[Any]

_MOST_RULES = 16
"""A member that more rules bind is offered every host: classes would cost more than they save."""


def best_of_each_class(masks: ConstraintMasks, member: int, rows: Counts, ranks: Sequence[Column]) -> Counts:
    """Of the `rows` that fit the member, those to offer. `ranks` order hosts, the weightiest first."""
    spec = masks.spec
    if len(masks.rules_of(member)) > _MOST_RULES:
        return rows
    keep = spec.instances
    traits: list[Column] = []
    if spec.members[member].shared:
        traits.append(masks.reach_classes[1][rows])
    for number in masks.rules_of(member):
        rule = spec.constraints[number]
        codes = masks.codes(rule.by)[rows]
        if rule.by == HOST_LABEL and rule.type == "together":
            return rows  # Instances cannot move one at a time; `fold_identical` deals with these.
        if rule.counts_domains and spec.instances > 1:
            return rows  # The tightest domain is known only by all its room.
        traits += [masks.codes(level)[rows] for level in rule.inner]
        largest_value = int(np.bincount(codes)[1:].max(initial=0))
        if rule.by != HOST_LABEL and (rule.type != "apart" or largest_value > spec.instances):
            traits.append(codes)
            continue
        # Any value that the set and its group have not touched is as good as another. Each instance can touch one.
        traits.append(_marked(masks, number, codes))
        if rule.by != HOST_LABEL:
            keep += (masks.bound[number] - 1) * largest_value
    traits = [trait for trait in traits if trait.min() != trait.max()]
    if not traits and len(ranks) == 1:
        return rows[lowest(ranks[0][rows], keep)]
    return rows[_first_of_each(traits, [rank[rows] for rank in ranks], keep)]


def fold_identical(masks: ConstraintMasks, rows: Counts, arrays: Sequence[Column]) -> Counts:
    """The places in `rows` to keep, where a class is the hosts that the request cannot tell apart at all."""
    if not len(rows):
        return rows
    traits = [column for array in arrays for column in array.reshape(len(rows), -1).T]
    for number, rule in enumerate(masks.spec.constraints):
        codes = masks.codes(rule.by)[rows]
        traits.append(_marked(masks, number, codes) if rule.levels == (HOST_LABEL,) else codes)
        traits += [masks.codes(level)[rows] for level in rule.inner]
    return np.sort(_first_of_each(traits, [masks.table.slack[rows]], masks.spec.instances))


def _marked(masks: ConstraintMasks, number: int, codes: Column) -> Column:
    """Tells apart only the values at which the group stands, and hosts without the label."""
    ours, others = masks.standing(number)
    return np.where((ours + others)[codes] > 0, codes, np.where(codes == 0, -1, 0))


def _first_of_each(traits: Sequence[Column], ranks: Sequence[Column], keep: int) -> Counts:
    order = np.lexsort([*reversed(ranks), *traits])
    starts = np.zeros(len(order), np.bool_)
    for trait in traits:
        starts[1:] |= trait[order][1:] != trait[order][:-1]
    places = np.arange(len(order))
    kept: Counts = order[places - np.maximum.accumulate(places * starts) < keep]
    return kept


PREFER, IMAGE = "prefer", "image"

_COMPRESS_ABOVE = 2**20


class Array(Struct, frozen=True, array_like=True):
    """A NumPy array on the link."""

    type: str
    shape: tuple[int, ...]
    data: bytes
    compressed: bool

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Array":
        large = array.nbytes > _COMPRESS_ABOVE
        return cls(array.dtype.str, array.shape, zlib.compress(array.tobytes(), 1) if large else array.tobytes(), large)

    def unpacked(self) -> NDArray[Any]:
        return np.frombuffer(zlib.decompress(self.data) if self.compressed else self.data, self.type).reshape(
            self.shape
        )


class Values(Struct, frozen=True):
    """The label of one constraint."""

    names: list[str]
    """Of the offered hosts, each once. Left empty for the label `host`."""
    codes: Array
    """Each offered host's place in `names`; -1 if it lacks the label."""
    counted: list[str] = []
    """For `spread`: the values that it is measured over."""
    inner: list["Values"] = []
    """For each further level."""
    if_empty: dict[str, list[float]] | None = None
    """For a hard `together` that this shard alone could not hold: each value's `room_if_empty`."""


class Offer(Struct, frozen=True):
    tallies: list[Tally]
    """For each member, over all of the shard's hosts."""
    hosts: list[str]
    arrays: dict[str, Array]
    """Each has a row for each offered host."""
    values: list[Values]
    """For each constraint."""


def demanded(spec: RequestSpec) -> list[str]:
    """The resources that the columns of `free` and `capacity` stand for."""
    return sorted({resource for member in spec.members for resource in member.resources})


def score_array(number: int) -> str:
    return f"score {number}"


def make_offer(
    table: HostTable,
    spec: RequestSpec,
    placement_context: PlacementContext,
    within: Mask | None = None,
    base_mask: FeasibilityMask = NO_MASK,
    policy_mask: PolicyMask | None = None,
) -> Offer:
    masks = ConstraintMasks(table, spec, placement_context, base_mask, policy_mask)
    surveys = [fit.survey(table, member, masks.feasibility(index)) for index, member in enumerate(spec.members)]
    wishes = [_wish_costs(table, member, masks.policy_mask.scores) for member in spec.members]
    offered = np.zeros_like(table.present)
    scarce = None if needs_gpus(spec) or spec.strategy != "pack" else gpu_hosts(table)
    penalty = 0.0 if scarce is None else GPU_HOST_PENALTY * scarce
    for index, (_, slots) in enumerate(surveys):
        rows = np.flatnonzero(slots if within is None else slots * within)
        if len(rows) > spec.instances:
            ranks = [*wishes[index].values(), kernel.preference(table, spec.members[index], spec.strategy) + penalty]
            if spec.instances > limits.HOSTS_IN_PLACEMENT:  # The preferred hosts may be too many to store.
                offered[rows[lowest(-slots[rows].astype(float), limits.HOSTS_IN_PLACEMENT)]] = True
            rows = best_of_each_class(masks, index, rows, ranks)
        offered[rows] = True
    rows = np.flatnonzero(offered)

    arrays = _room(table, spec, rows)
    arrays["slots"] = np.stack([slots[rows].astype(np.uint16) for _, slots in surveys], axis=1)
    for wish in (wish for wish in (PREFER, IMAGE) if any(wish in costs for costs in wishes)):
        costs = [each[wish][rows] if wish in each else np.zeros(len(rows)) for each in wishes]
        arrays[wish] = np.stack(costs, axis=1).astype(np.uint16)
    for number, scores in enumerate(masks.policy_mask.scores):
        arrays[score_array(number)] = scores[rows]
    if placement_context.pools:
        arrays["reach"] = np.stack([reach[rows] for reach in masks.reach], axis=1)
    arrays["slack"] = (table.slack + penalty)[rows]
    if any(rule.type == "together" and rule.by == HOST_LABEL for rule in spec.constraints):
        kept = fold_identical(masks, rows, [array for name, array in arrays.items() if name != "slack"])
        rows, arrays = rows[kept], {name: array[kept] for name, array in arrays.items()}

    return Offer(
        [tally for tally, _ in surveys],
        [table.names[row] for row in rows.tolist()],
        {name: Array.of(array) for name, array in arrays.items()},
        [_all_values(masks, number, rows) for number in range(len(spec.constraints))],
    )


def _wish_costs(table: HostTable, member: Member, scores: Sequence[Scores]) -> dict[str, NDArray[Any]]:
    """In order of rank. Each term of `prefer` that a host misses costs 1."""
    costs = {}
    if member.prefer:
        costs[PREFER] = np.sum([~table.labels.matching((term,)) for term in member.prefer], axis=0)
    costs |= {score_array(number): -each for number, each in enumerate(scores)}
    if member.image:
        costs[IMAGE] = (~table.labels.having_image(member.image)).astype(np.int64)
    return costs


def _room(table: HostTable, spec: RequestSpec, rows: Counts) -> dict[str, NDArray[Any]]:
    def columns(resources: Sequence[str], part: str) -> Counts:
        array = np.zeros((len(rows), len(resources)), np.int64)
        for index, resource in enumerate(resources):
            if column := table.columns.get(resource):
                array[:, index] = getattr(column, part)[rows]
        return array

    arrays = {"free": columns(demanded(spec), "free"), "capacity": columns(demanded(spec), "capacity")}
    with_devices = any(member.device_need for member in spec.members)
    if with_devices:
        arrays |= {"device_shares": table.device_shares[:, rows].T, "device_memory": table.device_memory[:, rows].T}
    if any(member.cells for member in spec.members):
        whole = ~table.has_cells[rows]
        for part, by_cell, missing in (("free", table.cell_free, 0), ("ceiling", table.cell_ceiling, -1)):
            array = np.full((len(rows), max(len(by_cell), 1), len(CELL_RESOURCES)), missing, np.int64)
            array[:, : len(by_cell)] = by_cell[:, :, rows].transpose(2, 0, 1)
            array[whole, 0] = columns(CELL_RESOURCES, part)[whole]
            arrays[f"cell_{part}"] = array
        if with_devices:
            arrays["device_cells"] = np.maximum(table.device_cells[:, rows].T, 0)
    return arrays


def _all_values(masks: ConstraintMasks, number: int, rows: Counts) -> Values:
    rule = masks.spec.constraints[number]
    values = _values(masks, number, rule, rows)
    if rule.type == "together" and not rule.soft:
        return structs.replace(values, if_empty=room_if_empty(masks, number))
    inner = [_values(masks, number, structs.replace(rule, by=level), rows) for level in rule.inner]
    return structs.replace(values, inner=inner)


def _values(masks: ConstraintMasks, number: int, rule: Constraint, rows: Counts) -> Values:
    codes, names = masks.codes(rule.by), masks.values(rule.by)
    counted = masks.counted(number) if rule.type == "spread" else np.zeros(0, np.int64)
    if rule.by == HOST_LABEL:
        # Of the hosts that are not offered, only the emptiest and the fullest bear on the skew. But a hard rule is
        # validated against its group as it is at the commit, when another may be the emptiest.
        offered = np.isin(counted, codes[rows], kind="table")
        if len(outside := counted[~offered]) and (rule.soft or not rule.group):
            standing = masks.standing(number)[0][outside]
            counted = np.union1d(counted[offered], outside[[standing.argmin(), standing.argmax()]])
        return Values([], Array.of(np.zeros(0, np.int32)), [str(names[code]) for code in counted.tolist()])
    used, places = np.unique(codes[rows], return_inverse=True)
    if len(used) and used[0] == 0:
        used, places = used[1:], places - 1
    return Values(
        [str(names[code]) for code in used.tolist()],
        Array.of(places.astype(np.int32)),
        [str(names[code]) for code in counted.tolist()],
    )
