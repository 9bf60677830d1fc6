"""The host's description: what the agent found, laid under what others have set.

The agent fills in what is absent, and changes or removes only a value that it set itself. Everything else stays.
"""

from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import Struct

from ringyard import Host
from ringyard.agent.hardware import Hardware
from scheduler import limits
from scheduler.amounts import GPU, GPU_MEMORY

T = TypeVar("T")

_IMAGE_LIST_CHARS = limits.HOST_BYTES // 2


class Findings(Struct, frozen=True):
    resources: dict[str, int] = {}
    labels: dict[str, str] = {}
    images: list[str] = []
    cells: list[dict[str, int]] = []


def findings_of(hardware: Hardware, labels: Mapping[str, str], images: Iterable[str]) -> Findings:
    resources = {"cpu": len(hardware.cpus), "memory": hardware.memory, "disk": hardware.disk}
    cells = [{"cpu": len(cell.cpus), "memory": cell.memory} for cell in hardware.cells]
    if gpus := hardware.gpus:
        resources[GPU] = len(gpus)
        if smallest := min(gpu.memory or 0 for gpu in gpus):  # The cluster divides it evenly among the devices.
            resources[GPU_MEMORY] = smallest * len(gpus)
        for cell, found in zip(cells, hardware.cells, strict=True):
            cell[GPU] = found.gpus
    return Findings(resources, dict(labels), list(dict.fromkeys(images)), cells)


def merge(host: Host | None, before: Findings, found: Findings) -> tuple[dict[str, Any], Findings]:
    """The new description, and the part of it that is the agent's. `before` is that part of the last one."""
    host = host or Host(name="", state="")
    resources, own_resources = _overlay(host.resources, before.resources, found.resources)
    labels, own_labels = _overlay(host.labels, before.labels, found.labels)
    for name in (*host.reserved, *host.overcommit):  # What was set about a resource outlasts the resource.
        if resources.get(name, -1) < (least := host.reserved.get(name, 0)):
            resources[name] = own_resources[name] = int(least)
    if not resources.get(GPU) and own_resources.pop(GPU_MEMORY, 0) and GPU_MEMORY not in host.reserved:
        resources[GPU_MEMORY] = own_resources[GPU_MEMORY] = 0
    their_images = [image for image in host.images if image not in before.images]
    own_images = _within_limits(their_images, [image for image in found.images if image not in their_images])
    their_cells = list(host.cells) if list(host.cells) != before.cells else []
    own_cells = found.cells if not their_cells and _cells_fit(found.cells, resources, host.overcommit) else []
    description = {
        "resources": resources,
        "reserved": host.reserved,
        "overcommit": host.overcommit,
        "labels": labels,
        "images": sorted([*their_images, *own_images]),
        "cells": their_cells or own_cells,
    }
    return description, Findings(own_resources, own_labels, own_images, own_cells)


def is_described(host: Host | None, description: Mapping[str, Any]) -> bool:
    return host is not None and all(host.raw.get(field) == value for field, value in description.items())


def _overlay(
    standing: Mapping[str, T | Any], before: Mapping[str, T], found: Mapping[str, T]
) -> tuple[dict[str, T | Any], dict[str, T]]:
    # A value that equals the finding counts as the agent's, so it recovers its part after losing its folder.
    theirs = {key: value for key, value in standing.items() if value not in (before.get(key), found.get(key))}
    own = {key: value for key, value in found.items() if key not in theirs}
    return own | theirs, own


def _within_limits(theirs: list[str], found: list[str]) -> list[str]:
    """An engine lists its newest images first, and those are kept."""
    kept: list[str] = []
    size = sum(map(len, theirs))
    for image in found:
        size += len(image)
        if len(theirs) + len(kept) >= limits.IMAGES or size > _IMAGE_LIST_CHARS:
            break
        kept.append(image)
    return kept


def _cells_fit(
    cells: list[dict[str, int]], resources: Mapping[str, int | Decimal], overcommit: Mapping[str, int | Decimal]
) -> bool:
    totals = {name: sum(cell.get(name, 0) for cell in cells) for name in ("cpu", "memory", GPU)}
    return (
        len(cells) <= limits.CELLS
        and all(total <= resources.get(name, 0) for name, total in totals.items())
        and totals[GPU] == resources.get(GPU, 0)
        and overcommit.get(GPU, 1) <= 1
    )
