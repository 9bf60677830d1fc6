"""Placement's resource classes as Ringyard's resources, and the annotation that the bridge and the filter share."""

from collections.abc import Mapping

from ringyard import Request
from ringyard.bridges.hosts import Amounts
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
