"""How many identical instances the pools allow, when each draws only on pools that its host reaches.

Hosts that reach the same pools are one class. For one shared resource or two this is a maximum flow, from the pools of
one through the classes to the pools of the other. For more it is hard in general, so pairs give bounds.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from scheduler.amounts import Amounts
from scheduler.shared import Pool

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
