"""Needs that change over a request's life, and the one booking that covers several of them."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from scheduler.amounts import GPU, GPU_MEMORY, WHOLE, Amounts

PHASES_IN_MEMBER = 32
PHASES_IN_REQUEST = 256


class Phase(Struct, frozen=True, omit_defaults=True, gc=False):
    """All that an instance needs for a while. The maps are as a member's."""

    resources: Amounts
    shared: Amounts = {}
    seconds: float = 0.0
    """0 for the last, which lasts until the request ends."""


def covering(phases: Sequence[Phase]) -> Phase:
    """The most that any of them needs: of the host, of each device and of each pool."""
    resources = _most(phase.resources for phase in phases)
    if GPU_MEMORY in resources:
        resources[GPU_MEMORY] = max(_memory_over(_devices(resources), phase.resources) for phase in phases)
    return Phase(resources, _most(phase.shared for phase in phases))


def _most(maps: Iterable[Amounts]) -> Amounts:
    most: Amounts = {}
    for amounts in maps:
        for resource, amount in amounts.items():
            most[resource] = max(amount, most.get(resource, 0))
    return dict(sorted(most.items()))


def _devices(resources: Amounts) -> int:
    return max(resources.get(GPU, 0) // WHOLE, 1)


def _memory_over(devices: int, resources: Amounts) -> int:
    """Memory is booked evenly over the devices, so each must have what a phase on fewer of them needs of one."""
    memory, own = resources.get(GPU_MEMORY, 0), _devices(resources)
    return memory if own == devices else -(-memory // own) * devices
