"""What one shard's hosts can do for each member of a request. Whole columns at a time."""

import numpy as np
from msgspec import Struct

from coordinator.explain.pooled import Reach
from scheduler import fit
from scheduler.amounts import GPU, GPU_MEMORY, Amounts
from scheduler.hosts import CORDONED
from scheduler.needs import Setting
from scheduler.requests import Member
from scheduler.table import Counts, HostTable

MANY = 10**12
"""Counting on one host stops here, so that sums stay within 64 bits."""
LARGEST_SUM = 2**62
MOST_CORDONED = 1_000


class Room(Struct, frozen=True):
    """For one member on its own."""

    slots: list[tuple[Reach, int]]
    """By the pools that the hosts reach."""
    hosts: int
    reasons: dict[str, int]
    limits: dict[str, int]
    """The hosts with room, each under the cause that allows the fewest instances on it."""


class ShardRoom(Struct, frozen=True):
    members: list[Room]
    free: Amounts
    """On the hosts that can take some member, up to `LARGEST_SUM`."""
    cordoned: dict[str, int]
    """The hosts that only a cordon rules out for some member, with the instances that they would take."""
    spread_over: list[list[str]]
    """For each constraint that is a soft `spread`, the values that it is measured over."""


def shard_room(setting: Setting) -> ShardRoom:
    table, spec = setting.table, setting.spec
    rooms, useful, if_uncordoned = [], np.zeros_like(table.present), np.zeros(len(table.names), np.int64)
    for index, member in enumerate(spec.members):
        needs = setting.needs(index)
        tally, capped = fit.survey(table, member, needs)
        mask = capped > 0
        slots = fit.slots(table, member, mask, MANY)
        by_reach: list[tuple[Reach, int]] = [((), int(slots.sum()))]
        if member.shared and setting.reach:
            by_reach = _by_reach(slots, *setting.reach_classes)
        rooms.append(Room(by_reach, int(mask.sum()), tally.reasons, _limits(table, member, slots)))
        useful |= mask
        if CORDONED in tally.reasons:
            waiting = fit.fitting(table, member, fit.Needs(needs.further, ready=~table.ready, first=needs.first))
            if_uncordoned += np.minimum(fit.slots(table, member, waiting), member.count)
    asked = {resource for member in spec.members for resource in member.resources} & table.columns.keys()
    roomiest = np.argsort(-if_uncordoned, kind="stable")[: min(np.count_nonzero(if_uncordoned), MOST_CORDONED)]
    return ShardRoom(
        rooms,
        {name: min(sum(table.columns[name].free[useful].tolist()), LARGEST_SUM) for name in sorted(asked)},
        {table.names[row]: int(if_uncordoned[row]) for row in roomiest.tolist()},
        [_spread_over(setting, number) for number in range(len(spec.constraints))],
    )


def _spread_over(setting: Setting, number: int) -> list[str]:
    rule = setting.spec.constraints[number]
    if not (rule.soft and rule.type == "spread"):
        return []
    values = setting.values(rule.by)
    return [values[code] or "" for code in setting.counted(number).tolist()]


def _by_reach(slots: Counts, classes: list[Reach], of_row: Counts) -> list[tuple[Reach, int]]:
    sums = np.zeros(len(classes), np.int64)
    np.add.at(sums, of_row, slots)
    return [(classes[number], int(sums[number])) for number in np.flatnonzero(sums).tolist()]


def _limits(table: HostTable, member: Member, slots: Counts) -> dict[str, int]:
    bounded = (slots > 0) & (slots < MANY)
    if not bounded.any():
        return {}
    # Of resources that allow equally many, the one with the least to spare runs out first. If none does, cells do.
    spare = [np.full(len(slots), np.inf)]
    for resource, amount in member.resources.items():
        alone = {resource: amount} | ({GPU: member.resources[GPU]} if resource == GPU_MEMORY else {})
        binds = fit.slots(table, Member(alone), bounded, MANY) == slots
        spare.append(np.where(binds, table.columns[resource].free / amount, np.inf))
    causes = [fit.NUMA, *(f"resource:{resource}" for resource in member.resources)]
    hosts = np.bincount(np.argmin(spare, axis=0)[bounded], minlength=len(causes)).tolist()
    return {cause: count for cause, count in zip(causes, hosts, strict=True) if count}
