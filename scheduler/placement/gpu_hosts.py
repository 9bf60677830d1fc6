"""The preference that keeps work without GPUs off the hosts that have them. It never decides what fits."""

from typing import TYPE_CHECKING

from scheduler.model.amounts import GPU
from scheduler.model.requests import RequestSpec

if TYPE_CHECKING:
    from scheduler.placement.table import HostTable, Mask

GPU_HOST_PENALTY = 32.0
"""Added to a host's slack, which is at most 1 for each resource."""


def needs_gpus(spec: RequestSpec) -> bool:
    return any(GPU in member.resources for member in spec.members)


def gpu_hosts(table: "HostTable") -> "Mask | None":
    """None if there is none."""
    column = table.columns.get(GPU)
    return column.capacity > 0 if column else None
