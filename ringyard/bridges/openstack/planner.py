"""The bridge's planner: what would make Placement's allocations agree with Ringyard. No I/O.

Each allocation is counted once: by the instance that covers it, or else as room that others have taken.
"""

import hashlib
import math
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

from ringyard import Instance, Request
from ringyard.bridges.hosts import Amounts, Description, add, excess
from ringyard.bridges.ledger import Ledger, seat_of, section
from ringyard.bridges.openstack.providers import (
    KIND,
    SEAT,
    SERVER,
    Allocation,
    Cloud,
    Provider,
    ProviderInventory,
    amounts_of,
    class_of,
    describe_host,
    describe_pool,
    is_left_to_nova,
    unit_of,
)

Demands = dict[str, Amounts]
"""By host or pool."""


@dataclass
class AllocationChanges:
    removals: list[str] = field(default_factory=list)
    """The bridge's consumers whose instances are gone."""
    writes: list[tuple[Request, dict[str, Allocation]]] = field(default_factory=list)
    """By consumer. Those of one request are written together or not at all."""


def consumer_of(seat: str, platform: str) -> str:
    """The second half signs the first, so the bridge can tell its own consumers with no record of them."""
    return str(_signed(hashlib.sha256(seat.encode()).digest()[:8], platform))


def is_own(consumer: str, platform: str) -> bool:
    parsed = uuid.UUID(consumer)
    return _signed(parsed.bytes[:8], platform) == parsed


def server_of(request: Request, ledger: Ledger) -> str | None:
    try:
        return str(uuid.UUID(str(section(request, KIND)[SERVER]))) if ledger.made_here(request) else None
    except (KeyError, ValueError):
        return None


def consumers(ledger: Ledger) -> set[str]:
    return {consumer for consumer, _ in _covers(ledger)}


def plan(cloud: Cloud, ledger: Ledger) -> AllocationChanges:
    result, wanted = AllocationChanges(), consumers(ledger)
    result.removals = sorted(each for each in cloud.allocations if each not in wanted and is_own(each, cloud.platform))
    promised: Counter[tuple[str, str]] = Counter()
    for request in ledger.requests.values():
        if not server_of(request, ledger) and (writes := dict(_missing(request, cloud, ledger, promised))):
            result.writes.append((request, writes))
    return result


def is_allocated(request: Request, cloud: Cloud, ledger: Ledger) -> bool:
    """Whether Placement holds any of its instances."""
    return any(consumer in cloud.allocations for consumer, _ in _held_by_bridge(request, ledger))


def covered_by(claim: Request, ledger: Ledger) -> Demands:
    """What a claim for a server accounts for: its own room, and that of the instance which the server has taken."""
    taken = [_demands(claim, instance) for instance in ledger.instances(claim)]
    seat = ledger.seats.get(str(section(claim, KIND).get(SEAT)))
    if seat and seat.request.tenant == claim.tenant and is_left_to_nova(seat.request):
        taken.append(_demands(*seat))
    total: Demands = {}
    for demands in taken:
        for place, amounts in demands.items():
            add(total.setdefault(place, {}), amounts)
    return total


def describe(
    cloud: Cloud,
    ledger: Ledger,
    migrations: Mapping[str, str] | None = None,
    adopting: Iterable[tuple[str, Demands]] = (),
) -> tuple[dict[str, Description], dict[str, Description]]:
    """The hosts, and the pools. `migrations` count as their servers, and `adopting` as if the ledger had it."""
    servers = migrations or {}
    covers: defaultdict[tuple[str, str], Amounts] = defaultdict(dict)
    for consumer, demands in (*_covers(ledger), *adopting):
        for place, amounts in demands.items():
            add(covers[consumer, place], amounts)

    def others(place: str, providers: list[Provider]) -> Amounts:
        held: defaultdict[str, Amounts] = defaultdict(dict)
        for provider in providers:
            for consumer, amounts in provider.allocations.items():
                add(held[servers.get(consumer, consumer)], amounts_of(amounts))
        total: Amounts = {}
        for consumer, has in held.items():
            add(total, excess(has, covers.get((consumer, place), {})))
        return total

    hosts = {name: describe_host(tree, others(name, tree), cloud) for name, tree in cloud.hosts.items()}
    return hosts, {name: describe_pool(name, pool, others(name, [pool])) for name, pool in cloud.pools.items()}


def _covers(ledger: Ledger) -> Iterator[tuple[str, Demands]]:
    """Each consumer that the ledger accounts for, and by how much."""
    for request in ledger.requests.values():
        if server := server_of(request, ledger):
            yield server, covered_by(request, ledger)
        else:
            yield from ((consumer, _demands(request, each)) for consumer, each in _held_by_bridge(request, ledger))


def _held_by_bridge(request: Request, ledger: Ledger) -> Iterator[tuple[str, Instance]]:
    for instance in ledger.instances(request) if not is_left_to_nova(request) else ():
        yield consumer_of(seat_of(request, instance), ledger.platform), instance


def _demands(request: Request, instance: Instance) -> Demands:
    demands = {instance.host: dict(instance.resources)}
    for resource, pool in instance.pools.items():
        member = next(each for each in request.raw["members"] if each["name"] == instance.member)
        demands.setdefault(pool, {})[resource] = member["shared"][resource]
    return demands


def _missing(
    request: Request, cloud: Cloud, ledger: Ledger, promised: Counter[tuple[str, str]]
) -> Iterator[tuple[str, Allocation]]:
    for consumer, instance in _held_by_bridge(request, ledger):
        held, allocation = cloud.allocations.get(consumer, {}), Allocation()
        for place, amounts in _demands(request, instance).items():
            providers = [cloud.pools[place]] if place in cloud.pools else cloud.hosts.get(place, [])
            for resource, amount in amounts.items():
                name = class_of(resource)
                if offers := [provider for provider in providers if name in provider.inventories]:
                    sizes = {
                        each.uuid: _whole(Fraction(amount) / unit_of(name), each.inventories[name]) for each in offers
                    }
                    chosen = _choose(offers, name, sizes, held, promised)
                    allocation.setdefault(chosen, {})[name] = sizes[chosen]
                else:  # Placement will refuse this, and say why.
                    allocation.setdefault(providers[0].uuid if providers else str(uuid.UUID(int=0)), {})[name] = 1
        if allocation != held:
            yield consumer, allocation


def _choose(
    offers: list[Provider], name: str, sizes: dict[str, int], held: Allocation, promised: Counter[tuple[str, str]]
) -> str:
    """Of the providers in a tree: the one that it already has, or else the fullest with room."""
    for provider in offers:
        if name in held.get(provider.uuid, {}):
            return provider.uuid

    def unfitness(provider: Provider) -> tuple[bool, int]:
        inventory, size = provider.inventories[name], sizes[provider.uuid]
        free = inventory.capacity - provider.used(name) - promised[provider.uuid, name]
        return size > min(free, inventory.max_unit), free

    chosen = min(offers, key=unfitness).uuid
    promised[chosen, name] += sizes[chosen]
    return chosen


def _whole(amount: Fraction, inventory: ProviderInventory) -> int:
    return math.ceil(max(amount, Fraction(inventory.min_unit)) / inventory.step_size) * inventory.step_size


def _signed(half: bytes, platform: str) -> uuid.UUID:
    first = uuid.UUID(bytes=half + bytes(8), version=5).bytes[:8]
    return uuid.UUID(bytes=first + hashlib.sha256(first + platform.encode()).digest()[:8], version=5)
