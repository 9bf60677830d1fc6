"""The parser of hosts and pools: it checks a body, and makes its amounts exact. Light to import."""

from collections.abc import Mapping
from typing import Any

import msgspec

from ringyard.api.decoding import convert, join
from ringyard.api.fields import Where
from ringyard.api.hosts import HostBody, PoolBody
from scheduler.model import limits
from scheduler.model.amounts import (
    CELL_RESOURCES,
    GPU,
    GPU_MEMORY,
    WHOLE,
    Amounts,
    parse_amounts,
    parse_ratio,
    units_per_whole,
)
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import HOST_LABEL, HostSpec
from scheduler.model.names import check_key, check_name, check_text, shown
from scheduler.model.pools import Pool, PoolSpec
from scheduler.model.selectors import Selector, parse_selector


def parse_host(plain: Mapping[str, object], field: str = "") -> HostSpec:
    return host_spec(convert(plain, HostBody, field), field)


def parse_pool(plain: Mapping[str, object], field: str = "") -> PoolSpec:
    return pool_spec(convert(plain, PoolBody, field), field)


def parse_where(where: Where, field: str) -> Selector:
    if isinstance(where, dict):
        for key, allowed in where.items():
            for value in allowed if isinstance(allowed, list) else [allowed]:
                _label_value(value, f"{field}.{check_key(key, field)}")
    return parse_selector(where, field)


def parse_reason(reason: str) -> str:
    return check_text(reason, "reason", limits.REASON_CHARS).strip()


def parse_gpus(numbers: list[float] | None) -> tuple[int, ...]:
    """The devices that a cordon names; none if it is for the host."""
    if numbers == []:
        raise Invalid("gpus: the list is empty; leave it out to mean the whole host")
    for number in numbers or ():
        if number not in range(limits.GPU_DEVICES):
            raise Invalid(f"gpus: {number:g} is not a device's number, from 0 to {limits.GPU_DEVICES - 1}")
    return tuple(sorted(set(map(int, numbers or ()))))


def label_changes(labels: dict[str, Any], name: str) -> dict[str, str | None]:
    """The labels to set, and None for those to remove."""
    checked = _labels({key: "" if value is None else value for key, value in labels.items()}, name, "labels")
    return {key: None if labels[key] is None else value for key, value in checked.items()}


def pool_spec(body: PoolBody, field: str = "", name_in_path: str | None = None) -> PoolSpec:
    name = _name(body.name, name_in_path, join(field, "name"))
    where = parse_where(body.where, join(field, "where")) if body.where else ()
    spec = PoolSpec(name, parse_amounts(body.resources, join(field, "resources")), where)
    if not spec.resources:
        raise Invalid(f"{join(field, 'resources')}: a pool needs at least one")
    if Pool(spec).largest_bytes() > limits.POOL_BYTES:
        raise TooLarge(f"{field or name}: the description is larger than the limit of {limits.POOL_BYTES} bytes")
    return spec


def host_spec(body: HostBody, field: str = "", name_in_path: str | None = None) -> HostSpec:
    name = _name(body.name, name_in_path, join(field, "name"))
    resources = parse_amounts(body.resources, join(field, "resources"))
    reserved = parse_amounts(body.reserved, join(field, "reserved"))
    for part, names in (("reserved", reserved), ("overcommit", body.overcommit)):
        if strangers := [resource for resource in names if resource not in resources]:
            raise Invalid(f"{join(field, part)}: the host has no resource {shown(strangers[0])}")
    overcommit = {
        resource: parse_ratio(body.overcommit[resource], join(field, f"overcommit.{resource}"))
        for resource in sorted(body.overcommit)
    }
    labels, images = _labels(body.labels, name, join(field, "labels")), _images(body.images, join(field, "images"))
    cells = _cells(body.cells, resources, overcommit, join(field, "cells")) if body.cells else ()
    spec = HostSpec(name, resources, reserved, overcommit, labels, images, cells)
    _check_amounts(spec, field)
    if len(msgspec.msgpack.encode(spec)) > limits.HOST_BYTES:
        raise TooLarge(f"{field or name}: the description is larger than the limit of {limits.HOST_BYTES} bytes")
    return spec


def _name(in_body: str | None, in_path: str | None, field: str) -> str:
    name = in_path if in_body is None else in_body
    if name is None:
        raise Invalid(f"{field}: this field is required")
    check_name(name, field)
    if in_path not in (None, name):
        raise Invalid(f"{field}: the body says {name}, but the path says {in_path}")
    return name


def _images(images: list[str], field: str) -> tuple[str, ...]:
    if len(images) > limits.IMAGES:
        raise TooLarge(f"{field}: {len(images)} images; the limit is {limits.IMAGES}")
    return tuple(sorted({check_key(image, field, limits.IMAGE_CHARS) for image in images}))


def _cells(bodies: list[dict[str, Any]], resources: Amounts, overcommit: Amounts, field: str) -> tuple[Amounts, ...]:
    if len(bodies) > limits.CELLS:
        raise TooLarge(f"{field}: {len(bodies)} cells; the limit is {limits.CELLS}")
    cells = [parse_amounts(body, f"{field}[{index}]") for index, body in enumerate(bodies)]
    for index, cell in enumerate(cells):
        if strangers := sorted(cell.keys() - {*CELL_RESOURCES, GPU}):
            raise Invalid(f"{field}[{index}]: a cell has only cpu, memory and gpu, not {shown(strangers[0])}")
        if cell.get(GPU, 0) % WHOLE:
            raise Invalid(f"{field}[{index}].{GPU}: a cell has whole devices")
    listed = sorted({resource for cell in cells for resource in cell})
    for resource in listed:
        if sum(cell.get(resource, 0) for cell in cells) > resources.get(resource, 0):
            raise Invalid(f"{field}: the cells have more {resource} than the host's `resources`")
    if sum(cell.get(GPU, 0) for cell in cells) != resources.get(GPU, 0) or overcommit.get(GPU, WHOLE) > WHOLE:
        raise Invalid(f"{field}: every {GPU} must belong to one cell, so list them all, and do not overcommit them")
    return tuple({resource: cell.get(resource, 0) for resource in listed} for cell in cells)


def _labels(labels: dict[str, Any], name: str, field: str) -> dict[str, str]:
    if len(labels) > limits.LABELS:
        raise TooLarge(f"{field}: {len(labels)} labels; the limit is {limits.LABELS}")
    if labels.get(HOST_LABEL, name) != name:
        raise Invalid(f"{field}.{HOST_LABEL}: this label is always the host's name")
    return {check_key(key, field): _label_value(labels[key], f"{field}.{key}") for key in sorted(labels)}


def _label_value(value: object, field: str) -> str:
    if not isinstance(value, str):
        raise Invalid(f"{field}: a label's value is text; write it in quotes")
    return check_text(value, field)


def _check_amounts(spec: HostSpec, field: str) -> None:
    for resource, amount in spec.reserved.items():
        if amount > spec.resources[resource]:
            raise Invalid(f"{join(field, 'reserved')}.{resource}: is more than the host has")
    for part, amounts in (("resources", spec.resources), ("reserved", spec.reserved)):
        if amounts.get(GPU, 0) % WHOLE:
            raise Invalid(f"{join(field, part)}.{GPU}: a host has whole devices")
    if spec.resources.get(GPU_MEMORY) and not spec.resources.get(GPU):
        raise Invalid(f"{join(field, 'resources')}.{GPU_MEMORY}: the host has no {GPU} for it to belong to")
    if max(spec.devices, spec.resources.get(GPU, 0) // WHOLE) > limits.GPU_DEVICES:
        raise TooLarge(f"{join(field, 'resources')}.{GPU}: the limit is {limits.GPU_DEVICES} devices on a host")
    for resource in spec.overcommit:
        if spec.capacity[resource] > limits.AMOUNT * units_per_whole(resource):
            raise Invalid(f"{join(field, 'overcommit')}.{resource}: the capacity would be above the limit of 2^53")
