"""The whole cluster's room for each member of a request, summed from the shards' answers."""

import asyncio
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from coordinator.explain.host_verdicts import HostVerdict
from coordinator.explain.policy_steps import PolicyStep, policy_steps
from coordinator.explain.pooled import Bounds, Reach, pooled_room
from coordinator.explain.room import MANY, MOST_CORDONED, Room, ShardRoom
from coordinator.policy.walk import Walk
from scheduler.amounts import Amounts
from scheduler.errors import Refusal
from scheduler.needs import Surroundings
from scheduler.policy.rulebook import Rulebook
from scheduler.requests import Member, RequestSpec


class MemberRoom(Struct, frozen=True):
    name: str
    count: int
    fits: int
    hosts: int
    reasons: dict[str, int]
    limits: dict[str, int]


@dataclass(frozen=True)
class Census:
    around: Surroundings
    members: list[MemberRoom]
    bounds: list[Bounds]
    """For each member on its own, leaving aside the rules between its instances."""
    free: Amounts
    cordoned: list[str]
    """The roomiest first."""
    spread_over: list[set[str]]
    host: HostVerdict | None
    policies: list[PolicyStep]
    held_back: Refusal | None
    """By a gate or a plug-in."""


async def take_census(
    spec: RequestSpec,
    around: Surroundings,
    shards: Sequence[ShardRoom],
    host: HostVerdict | None,
    rulebook: Rulebook,
    walk: Walk,
) -> Census:
    members, bounds = [], []
    for index, member in enumerate(spec.members):
        await asyncio.sleep(0)  # Each member with pools costs a few flows, and there may be hundreds.
        rooms = [shard.members[index] for shard in shards]
        bounds.append(_bounds(member, around, rooms))
        fits, hosts = min(bounds[-1].least, MANY), sum(room.hosts for room in rooms)
        reasons, limits = _summed(room.reasons for room in rooms), _summed(room.limits for room in rooms)
        if scarcest := bounds[-1].scarcest:
            limits = {f"pool:{scarcest}": hosts}
        members.append(MemberRoom(member.name, member.count, fits, hosts, reasons, limits))
    cordoned = _summed(shard.cordoned for shard in shards)
    return Census(
        around,
        members,
        bounds,
        _summed(shard.free for shard in shards),
        sorted(cordoned, key=lambda name: (-cordoned[name], name))[:MOST_CORDONED],
        [set().union(*values) for values in zip(*(shard.spread_over for shard in shards), strict=True)],
        host,
        policy_steps(rulebook, spec, walk, [(each.hosts, each.reasons) for each in members]),
        walk.refusal,
    )


def _bounds(member: Member, around: Surroundings, rooms: list[Room]) -> Bounds:
    slots = Counter[Reach]()
    for room in rooms:
        slots.update(dict(room.slots))
    if member.shared and slots.total():
        return pooled_room(member.shared, around.pools, slots)
    return Bounds(slots.total(), slots.total(), None)


def _summed(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    total = Counter[str]()
    for each in counts:
        total.update(each)
    return dict(total)
