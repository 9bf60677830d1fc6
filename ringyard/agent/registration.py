"""Host registration: the host's description, kept in line with the machine.

The agent fills in what is absent, and changes or removes only a value that it set itself. Everything else stays.
"""

import asyncio
import shutil
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, TypeVar

from msgspec import Struct, structs

from ringyard import ApiError, AsyncClient, Host
from ringyard.agent.engines import Engine, parse_images
from ringyard.agent.hardware import Hardware, Processor, find_gpus, find_hardware, find_processor
from ringyard.agent.job_folder import load, save
from ringyard.agent.programs import FailureLog, log, output_of
from ringyard.agent.settings import AgentSettings
from ringyard.inventory.units import MACHINE_ID_LABEL
from scheduler.model import limits
from scheduler.model.amounts import GPU, GPU_MEMORY, to_text
from scheduler.model.jobs import ENGINE_LABEL, TENANTS_LABEL, WORKER_LABEL

T = TypeVar("T")

_IMAGE_LIST_CHARS = limits.HOST_BYTES // 2
_GPU_MODEL = "gpu-model"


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


def hardware_labels(hardware: Hardware, processor: Processor) -> dict[str, str]:
    """What selectors can ask of the machine. A value is empty if it is not known."""
    return {
        "arch": hardware.architecture,
        "vendor": processor.vendor,
        "cpu-model": processor.model,
        _GPU_MODEL: ",".join(sorted({gpu.model for gpu in hardware.gpus})),
        "largest-disk": to_text("disk", hardware.largest_disk) if hardware.largest_disk else "",
    }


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


class Registration:
    """Registers this machine as a host, and updates the description when its hardware changes."""

    def __init__(self, client: AsyncClient, settings: AgentSettings, troubles: FailureLog) -> None:
        self._client, self._settings, self._troubles = client, settings, troubles
        self._path = settings.data / "findings"
        self._own = load(self._path, Findings) or Findings()
        self._found = self._own
        self._overruled: dict[str, object] = {}
        self.due = asyncio.Event()
        """Set when the cluster may lack this host."""
        self.hardware: Hardware = find_hardware(settings.disk, ())
        self.engine: Engine | None = None
        self._processor: Processor | None = None

    async def survey(self) -> None:
        """What a tool found stands while the tool is silent."""
        gpus, images = None, None
        with self._troubles.outlasting("the processor", calls_cluster=False):
            self._processor = self._processor or await find_processor()
        with self._troubles.outlasting("GPUs", calls_cluster=False):
            gpus = await find_gpus()
        for engine in [self.engine] if self.engine else map(Engine, filter(shutil.which, self._settings.engines)):
            with self._troubles.outlasting(f"images of {engine.name}", calls_cluster=False):
                images, self.engine = parse_images(await output_of(engine.list_images())), engine
                break
        self.hardware = find_hardware(self._settings.disk, self.hardware.gpus if gpus is None else gpus)
        if images is None and any(map(shutil.which, self._settings.engines)):
            images = self._found.images
        found = findings_of(self.hardware, self._labels(), images or ())
        if gpus is None:
            known = {name: amount for name, amount in self._found.resources.items() if name in (GPU, GPU_MEMORY)}
            model = {key: value for key, value in self._found.labels.items() if key == _GPU_MODEL}
            found = structs.replace(
                found, resources=found.resources | known, labels=model | found.labels, cells=self._found.cells
            )
        self._found = found

    async def join(self) -> None:
        """Pin all calls to the cluster's ledger. Raises, and leaves them failing, if that is not this agent's."""
        path = self._settings.data / "ledger"
        identity, remembered = await self._client.get_identity(self._settings.name), load(path, str) or ""
        identity.require_successor_of(remembered)
        if identity.ledger != remembered:
            save(path, identity.ledger)
        await self._client.pin_ledger(identity)

    async def register(self) -> None:
        """The write holds only if nobody else has written since the read."""
        await self.join()
        while True:
            host = await self._standing()
            description, own = merge(host, self._own, self._found)
            revision = host.revision if host else "none"
            if is_described(host, description):
                break
            try:
                await self._client.put_host(self._settings.name, description, if_revision=revision)
            except ApiError as error:
                if error.code != "changed":
                    raise
            else:
                log.info("%s the host %s", "described" if host else "registered", self._settings.name)
                break
        if own != self._own:
            self._own = own
            save(self._path, own)
        self._mention_overruled(description["resources"] | description["labels"])

    async def _standing(self) -> Host | None:
        try:
            return await self._client.get_host(self._settings.name)
        except ApiError as error:
            if error.code != "not_found":
                raise
            return None

    def _labels(self) -> dict[str, str]:
        work = self._settings.work
        labels = {
            **hardware_labels(self.hardware, self._processor or Processor()),
            MACHINE_ID_LABEL: self.hardware.machine_id,
            WORKER_LABEL: "true" if work else "",
            TENANTS_LABEL: ",".join(self._settings.served) if work else "",
            ENGINE_LABEL: self.engine.name if work and self.engine else "",
        }
        return {key: value for key, value in labels.items() if value} | self._settings.labels

    def _mention_overruled(self, standing: dict[str, object]) -> None:
        for name, found in {**self._found.resources, **self._found.labels}.items():
            if standing.get(name) not in (found, self._overruled.get(name)):
                log.info("%s is %s here; keeping %s, which was set on the host", name, found, standing.get(name))
        self._overruled = standing
