"""Placement's resource providers and classes, as hosts, pools and resources.

A tree of providers is one host, and a sharing provider is a pool.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

from msgspec import Struct

from ringyard import Request
from ringyard.bridges.hosts import CLUSTER, CORDONED, PLATFORM, Amounts, Description, host_name
from ringyard.bridges.ledger import section

KIND = "openstack"
SERVER = "server"
"""In the annotation: the Nova server whose own allocation this request accounts for."""
SEAT = "seat"
"""With `server`: the instance of another request that the server has taken."""
ALLOCATE = "allocate"
"""False leaves the allocations of a request to Nova."""

_RESOURCES = {"VCPU": ("cpu", 1), "MEMORY_MB": ("memory", 2**20), "DISK_GB": ("disk", 2**30)}
_CLASSES = {resource: name for name, (resource, _) in _RESOURCES.items()}


def resource_of(resource_class: str) -> str:
    return _RESOURCES.get(resource_class, (resource_class, 1))[0]


def class_of(resource: str) -> str:
    return _CLASSES.get(resource, resource)


def unit_of(resource_class: str) -> int:
    return _RESOURCES.get(resource_class, (resource_class, 1))[1]


def amounts_of(by_class: Mapping[str, int]) -> Amounts:
    return {resource_of(name): amount * unit_of(name) for name, amount in by_class.items()}


def is_left_to_nova(request: Request) -> bool:
    return section(request, KIND).get(ALLOCATE) is False


_SHARES = "MISC_SHARES_VIA_AGGREGATE"
_DISABLED = "COMPUTE_STATUS_DISABLED"
_MOST_LABELS = 256

Allocation = dict[str, dict[str, int]]
"""One consumer's amounts, by provider and resource class."""


class ProviderInventory(Struct, frozen=True):
    total: int
    reserved: int = 0
    min_unit: int = 1
    max_unit: int = 2**31 - 1
    step_size: int = 1
    allocation_ratio: float = 1.0

    @property
    def capacity(self) -> int:
        return int((self.total - self.reserved) * self.allocation_ratio)


class Provider(Struct, frozen=True):
    uuid: str
    name: str
    root_provider_uuid: str
    generation: int = 0
    inventories: dict[str, ProviderInventory] = {}
    traits: tuple[str, ...] = ()
    aggregates: tuple[str, ...] = ()
    allocations: dict[str, dict[str, int]] = {}
    """By consumer."""
    consumer_generations: dict[str, int] = {}

    def used(self, resource_class: str) -> int:
        return sum(amounts.get(resource_class, 0) for amounts in self.allocations.values())


@dataclass(frozen=True)
class Cloud:
    platform: str
    hosts: dict[str, list[Provider]]
    pools: dict[str, Provider]
    allocations: dict[str, Allocation]
    """By consumer."""
    generations: dict[str, int]
    """By consumer: the oldest that any provider showed, so that no write rests on an outdated part."""
    id: str
    down: Collection[str] = ()
    """The root providers whose compute service is down."""


def cloud_of(providers: Mapping[str, Provider], platform: str, id: str, down: Collection[str] = ()) -> Cloud:
    trees: defaultdict[str, list[Provider]] = defaultdict(list)
    allocations: defaultdict[str, Allocation] = defaultdict(dict)
    generations: dict[str, int] = {}
    pools = {}
    for provider in sorted(providers.values(), key=lambda each: each.name):
        if _SHARES in provider.traits and provider.inventories:
            pools[host_name(provider.name, platform)] = provider
        elif root := providers.get(provider.root_provider_uuid):
            trees[host_name(root.name, platform)].append(provider)
        for consumer, amounts in provider.allocations.items():
            allocations[consumer][provider.uuid] = amounts
        for consumer, generation in provider.consumer_generations.items():
            generations[consumer] = min(generation, generations.get(consumer, generation))
    hosts = {name: tree for name, tree in trees.items() if any(each.inventories for each in tree)}
    return Cloud(platform, hosts, pools, dict(allocations), generations, id, down)


def describe_host(tree: list[Provider], others: Amounts, cloud: Cloud) -> Description:
    """Its capacity is Placement's, less what `others` have. It may all be gone."""
    description = Description({}, _labels(tree, cloud))
    for name in sorted({name for provider in tree for name in provider.inventories}):
        inventories = [provider.inventories[name] for provider in tree if name in provider.inventories]
        resource, unit = resource_of(name), unit_of(name)
        left = max(sum(each.capacity for each in inventories) * unit - others.get(resource, 0), 0)
        # Resources less reserved is also the most that one instance may get, which is what `max_unit` says.
        ceiling = min(left, max(min(each.max_unit, each.capacity) for each in inventories) * unit)
        description.resources[resource] = total = max(sum(each.total for each in inventories) * unit, ceiling)
        if ceiling < total:
            description.reserved[resource] = total - ceiling
        if left > ceiling > 0:
            description.overcommit[resource] = _ratio(Fraction(left), Fraction(ceiling), unit)
    return description


def describe_pool(name: str, provider: Provider, others: Amounts) -> Description:
    """`labels` are those of the hosts that reach it."""
    sizes = {resource_of(each): inventory.capacity * unit_of(each) for each, inventory in provider.inventories.items()}
    left = {resource: max(size - others.get(resource, 0), 0) for resource, size in sizes.items()}
    return Description(left, {_reaching(name): "true"})


def _ratio(left: Fraction, ceiling: Fraction, unit: int) -> Decimal:
    """A ratio has three decimals. Round up unless that would add a whole unit, which Placement does not have."""
    thousandths = math.ceil(left / ceiling * 1000)
    if ceiling * thousandths / 1000 // unit > left // unit:
        thousandths -= 1
    return Decimal(thousandths) / 1000


def _labels(tree: list[Provider], cloud: Cloud) -> dict[str, str]:
    traits = _union(provider.traits for provider in tree)
    aggregates = _union(provider.aggregates for provider in tree)
    is_out = _DISABLED in traits or tree[0].root_provider_uuid in cloud.down
    labels = {PLATFORM: cloud.platform, CLUSTER: cloud.id} | ({CORDONED: "true"} if is_out else {})
    reached = [name for name, pool in cloud.pools.items() if not set(pool.aggregates).isdisjoint(aggregates)]
    keys = [*map(_reaching, reached), *(f"aggregate/{each}" for each in aggregates)]
    # Of too many traits, an operator's own are the last to be left out.
    keys += [f"trait/{each}" for each in sorted(traits, key=lambda trait: not trait.startswith("CUSTOM_"))]
    return labels | dict.fromkeys(keys[: _MOST_LABELS - 3], "true")


def _reaching(pool: str) -> str:
    return f"pool/{pool}"


def _union(groups: Iterable[tuple[str, ...]]) -> list[str]:
    return sorted({each for group in groups for each in group})
