"""One shard's room for each member of a request, and why a host is ruled out.

To count what pools allow, each instance draws only on pools that its host reaches.

Hosts that reach the same pools are one class. For one shared resource or two this is a maximum flow, from the pools
of one through the classes to the pools of the other. For more it is hard in general, so pairs give bounds.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec import Struct

from coordinator.explain.phrases import amount_text, quoted, window_text
from scheduler.model.amounts import CELL_RESOURCES, GPU, GPU_MEMORY, WHOLE, Amounts, to_text
from scheduler.model.calendar import WINDOW
from scheduler.model.errors import NotFound
from scheduler.model.hosts import CORDONED, DRAINING, LOST, NUMA, Cordon, Host
from scheduler.model.jobs import TENANTS_LABEL
from scheduler.model.names import listed
from scheduler.model.pools import Pool
from scheduler.model.requests import Member
from scheduler.model.selectors import TAINT, Requirement, leaves, selector_text
from scheduler.placement import fit
from scheduler.placement.admission import TENANT
from scheduler.placement.constraints import ConstraintMasks
from scheduler.placement.policy_result import is_policy
from scheduler.placement.table import Counts, HostTable

Reach = tuple[int, ...]
"""Pools, by index."""

_Supply = dict[int, int]
"""How many instances each pool can serve with one resource."""

_SOURCE, _SINK = 0, 1
_MOST_PAIRS = 15


class Bounds(NamedTuple):
    least: int
    most: int
    scarcest: str | None
    """The shared resource that allows the fewest, if the hosts have room for more."""


def pooled_room(shared: Amounts, pools: Sequence[Pool], slots: Mapping[Reach, int]) -> Bounds:
    on_hosts = sum(slots.values())
    supplies = {
        resource: {at: min(pool.free(resource) // amount, on_hosts) for at, pool in enumerate(pools)}
        for resource, amount in shared.items()
    }
    alone = {resource: sum(_flow(slots, supply, None).values()) for resource, supply in supplies.items()}
    order = sorted(alone, key=alone.__getitem__)
    room = {
        reach: min(count, *(sum(supply[at] for at in reach) for supply in supplies.values()))
        for reach, count in slots.items()
    }
    least, most = 0, alone[order[0]]
    for first, second in list(combinations(order, 2))[:_MOST_PAIRS] or [(order[0], order[0])]:
        taken = _flow(room, supplies[first], supplies[second] if second != first else None)
        most = min(most, sum(taken.values()))
        for resource in order:
            if resource not in (first, second):
                taken = _flow(taken, supplies[resource], None)  # Taking fewer never harms the resources before.
        least = max(least, sum(taken.values()))
        if least == most:
            break
    return Bounds(least, most, order[0] if most < on_hosts else None)


def _flow(room: Mapping[Reach, int], first: _Supply, second: _Supply | None) -> dict[Reach, int]:
    """How many instances go to each class, so that the most go in all."""
    # Imported here, so that replicas without pools never load it.
    from ortools.graph.python.max_flow import SimpleMaxFlow  # type: ignore[import-untyped, unused-ignore]

    network, pools = SimpleMaxFlow(), len(first)
    network.add_arc_with_capacity(_SOURCE, _SINK, 0)
    for at in range(pools):
        network.add_arc_with_capacity(_SOURCE, 2 + at, first[at])
        network.add_arc_with_capacity(2 + pools + at, _SINK, second[at] if second else 0)
    through = {}
    for number, (reach, count) in enumerate(room.items()):
        entry = 2 + 2 * pools + 2 * number
        through[reach] = network.add_arc_with_capacity(entry, _SINK if second is None else entry + 1, count)
        for at in reach:
            network.add_arc_with_capacity(2 + at, entry, count)
            network.add_arc_with_capacity(entry + 1, 2 + pools + at, count)
    status = network.solve(_SOURCE, _SINK)
    assert status == network.OPTIMAL, status
    return {reach: network.flow(arc) for reach, arc in through.items()}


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


def shard_room(masks: ConstraintMasks) -> ShardRoom:
    table, spec = masks.table, masks.spec
    rooms, useful, if_uncordoned = [], np.zeros_like(table.present), np.zeros(len(table.names), np.int64)
    for index, member in enumerate(spec.members):
        feasibility = masks.feasibility(index)
        tally, capped = fit.survey(table, member, feasibility)
        mask = capped > 0
        slots = fit.slots(table, member, mask, MANY)
        by_reach: list[tuple[Reach, int]] = [((), int(slots.sum()))]
        if member.shared and masks.reach:
            by_reach = _by_reach(slots, *masks.reach_classes)
        rooms.append(Room(by_reach, int(mask.sum()), tally.reasons, _limits(table, member, slots)))
        useful |= mask
        if CORDONED in tally.reasons:
            waiting = fit.fitting(
                table, member, fit.FeasibilityMask(feasibility.further, ready=~table.ready, first=feasibility.first)
            )
            if_uncordoned += np.minimum(fit.slots(table, member, waiting), member.count)
    asked = {resource for member in spec.members for resource in member.resources} & table.columns.keys()
    roomiest = np.argsort(-if_uncordoned, kind="stable")[: min(np.count_nonzero(if_uncordoned), MOST_CORDONED)]
    return ShardRoom(
        rooms,
        {name: min(sum(table.columns[name].free[useful].tolist()), LARGEST_SUM) for name in sorted(asked)},
        {table.names[row]: int(if_uncordoned[row]) for row in roomiest.tolist()},
        [_spread_over(masks, number) for number in range(len(spec.constraints))],
    )


def _spread_over(masks: ConstraintMasks, number: int) -> list[str]:
    rule = masks.spec.constraints[number]
    if not (rule.soft and rule.type == "spread"):
        return []
    values = masks.values(rule.by)
    return [values[code] or "" for code in masks.counted(number).tolist()]


def _by_reach(slots: Counts, classes: list[Reach], of_row: Counts) -> list[tuple[Reach, int]]:
    sums = np.zeros(len(classes), np.int64)
    np.add.at(sums, of_row, slots)
    return [(classes[number], int(sums[number])) for number in np.flatnonzero(sums).tolist()]


def _limits(table: HostTable, member: Member, slots: Counts) -> dict[str, int]:
    bounded = (slots > 0) & (slots < MANY)
    if not bounded.any():
        return {}
    if member.exclusive:
        return {fit.EXCLUSIVE: int(bounded.sum())}
    # Of resources that allow equally many, the one with the least to spare runs out first. If none does, cells do.
    spare = [np.full(len(slots), np.inf)]
    for resource, amount in member.resources.items():
        alone = {resource: amount} | ({GPU: member.resources[GPU]} if resource == GPU_MEMORY else {})
        binds = fit.slots(table, Member(alone), bounded, MANY) == slots
        spare.append(np.where(binds, table.columns[resource].free / amount, np.inf))
    causes = [NUMA, *(f"resource:{resource}" for resource in member.resources)]
    hosts = np.bincount(np.argmin(spare, axis=0)[bounded], minlength=len(causes)).tolist()
    return {cause: count for cause, count in zip(causes, hosts, strict=True) if count}


class Cause(Struct, frozen=True):
    cause: str
    detail: str


class MemberVerdict(Struct, frozen=True):
    name: str
    fits: int
    causes: list[Cause]
    placed: int = 0


class HostVerdict(Struct, frozen=True):
    name: str
    members: list[MemberVerdict]


def host_verdict(masks: ConstraintMasks, name: str, policy_detail: Callable[[str], str]) -> HostVerdict:
    table = masks.table
    if name not in table.hosts:
        raise NotFound(f"there is no host {name}")
    host, row, verdicts = table.hosts[name], table.row_of[name], []
    for index, member in enumerate(masks.spec.members):
        failed = [cause for cause, passing in fit.tests(table, member, masks.feasibility(index)) if not passing[row]]
        # A plug-in has no say on a host that something else kept from it.
        if len(failed := list(dict.fromkeys(failed))) > 1:
            steps = masks.placement_context.policy_result.steps
            unasked = [step.cause for step in steps if step.choices and name not in step.choices[index].dropped]
            failed = [cause for cause in failed if cause not in unasked] or failed[:1]
        # A cell or a device cannot have what its host lacks, and saying so twice only confuses.
        if any(f"resource:{resource}" in failed for resource in (*CELL_RESOURCES, GPU)):
            failed = [cause for cause in failed if cause != NUMA]
        fits = 0 if failed else int(fit.slots(table, member, table.mask_of([name]), MANY)[row])
        for resource, amount in member.shared.items():
            reached = (pool for pool in masks.placement_context.pools if host.spec.matches(pool.spec.where))
            fits = min(fits, sum(pool.free(resource) // amount for pool in reached))
        causes = [
            Cause(cause, policy_detail(cause) if is_policy(cause) else _detail(cause, host, member, masks))
            for cause in failed
        ]
        verdicts.append(MemberVerdict(member.name, fits, causes))
    return HostVerdict(name, verdicts)


def _detail(cause: str, host: Host, member: Member, masks: ConstraintMasks) -> str:
    kind, _, subject = cause.partition(":")
    if kind == "where":
        unmet = tuple(term for term in member.where if not host.spec.matches((term,)))
        tested = dict.fromkeys(_tested_text(host, term) for term in leaves(unmet))
        return f"needs {selector_text(unmet)}; has {listed(list(tested))}"
    if kind == TAINT:
        taints = listed([_label_text(host, key) for key in host.spec.untolerated(member.where)])
        return f"takes only requests whose `where` asks for {taints}, or names the host"
    if kind == TENANT:
        return f"its agent runs only the jobs of {host.spec.label(TENANTS_LABEL)}; see its --tenant"
    if kind == WINDOW and (calendar := masks.table.calendar):
        return window_text(next(each for each in calendar.occurrences if each.name == subject), calendar.now)
    if kind in (CORDONED, DRAINING, LOST):
        return f"it is {host.record.state}{_reason(host.record.cordon)}"
    if kind == "resource":
        cordons = host.record.gpu_cordons if subject in (GPU, GPU_MEMORY) else ()
        out = "".join(f"; GPU {number} is cordoned{_reason(cordon)}" for number, cordon in cordons)
        return f"needs {amount_text(subject, member.resources[subject])}; {_shortage(host, member, subject)}{out}"
    if kind == fit.EXCLUSIVE:
        return "an instance has it to itself" if host.usage.exclusive else "needs an empty host; it has other work"
    if kind == NUMA:
        return _cell_shortage(host, member)
    if kind == "label":
        return f"a constraint goes by {subject}, and it has no such label"
    if kind == "pool":
        pools = [pool for pool in masks.placement_context.pools if subject in pool.spec.resources]
        reached = [pool for pool in pools if host.spec.matches(pool.spec.where)]
        best = max(reached, key=lambda pool: pool.free(subject), default=None)
        has = (
            f"{best.spec.name} has {amount_text(subject, best.free(subject))} free" if best else "reaches no such pool"
        )
        return f"needs {amount_text(subject, member.shared[subject])}; {has}"
    if kind == "group":
        rule = next(rule for rule in masks.spec.constraints if rule.group == subject)
        return f"{quoted(rule)} allows none with {_label_text(host, rule.by)}"
    return ""


def _reason(cordon: Cordon | None) -> str:
    return f": {cordon.reason}" if cordon and cordon.reason else ""


def _tested_text(host: Host, term: Requirement) -> str:
    if (resource := term.resource) and host.spec.label(term.key) is None:
        return f"{term.key}={to_text(resource, host.spec.resources.get(resource, 0))}"
    return _label_text(host, term.key)


def _label_text(host: Host, key: str) -> str:
    value = host.spec.label(key)
    return f"no {key}" if value is None else f"{key}={value}"


def _shortage(host: Host, member: Member, resource: str) -> str:
    spec, asked = host.spec, member.resources[resource]
    capacity = spec.capacity.get(resource, 0)
    free = max(capacity - host.unavailable.get(resource, 0), 0)
    if not capacity:
        return "has none"
    if free < asked:
        return f"{amount_text(resource, free)} of {amount_text(resource, capacity)} is free"
    if spec.ceiling[resource] < asked:
        return f"one instance gets at most {amount_text(resource, spec.ceiling[resource])}, despite overcommit"
    shares, memory = host.free_devices()
    if resource == GPU and asked >= WHOLE:
        return f"{shares.count(WHOLE)} of {len(shares)} devices are wholly free"
    if resource == GPU:
        return f"no device has more than {amount_text(GPU, max(shares, default=0))} free"
    need = member.device_need
    assert need and resource == GPU_MEMORY
    usable = (min(left, spec.device_ceiling) for share, left in zip(shares, memory, strict=True) if share >= need.share)
    most = amount_text(resource, max(usable, default=0))
    if need.count == 1:
        return f"no device that it could use has more than {most} free"
    return f"fewer than {need.count} free devices have {amount_text(resource, need.memory)} each; the best has {most}"


def _cell_shortage(host: Host, member: Member) -> str:
    free = host.free_cells()
    if len(free) < member.cells:
        return f"needs {member.cells} cells; has {len(free)}"
    devices = list(zip(host.spec.device_cells, host.free_devices()[0], strict=True))

    def text(amounts: tuple[int, ...], gpu: int) -> str:
        pairs = zip((*CELL_RESOURCES, GPU), (*amounts, gpu), strict=True)
        return ",".join(f"{name}={amount_text(name, amount)}" for name, amount in pairs if name in member.resources)

    cells = [text(left, sum(share for cell, share in devices if cell == at)) for at, left in enumerate(free)]
    within = "one cell" if member.cells == 1 else f"each of {member.cells} cells"
    part = text(member.cell_part, member.resources.get(GPU, 0) // member.cells)
    return f"needs {part} in {within}; its cells have {listed(cells)} free"
