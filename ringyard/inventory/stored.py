"""Hosts and pools as a cluster has them, in a form that compares with a file's and can be sent again."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ringyard import Host, Pool
from ringyard.api.replies import Amount
from ringyard.bridges.hosts import PLATFORM
from ringyard.server.host_parser import parse_where
from scheduler.amounts import WHOLE, Amounts, from_thousandths, to_text, units_per_whole
from scheduler.hosts import READY, HostSpec
from scheduler.selectors import selector_form
from scheduler.shared import PoolSpec


class StoredHost(NamedTuple):
    spec: HostSpec
    state: str
    """Of a lost host, the state that it returns to."""
    instances: int
    managed: bool
    """Whether a bridge or an agent describes it."""
    revision: str | None = None

    @property
    def ready(self) -> bool:
        return self.state == READY


def stored_host(host: Host) -> StoredHost:
    ratios = {name: int(ratio * WHOLE) for name, ratio in host.overcommit.items()}
    cells = tuple(map(_in_units, host.cells))
    spec = HostSpec(
        host.name, _in_units(host.resources), _in_units(host.reserved), ratios, host.labels, host.images, cells
    )
    managed = bool(host.grace) or PLATFORM in host.labels
    return StoredHost(spec, host.resumes or host.state, host.instances, managed, host.revision)


def stored_pool(pool: Pool) -> PoolSpec:
    return PoolSpec(pool.name, _in_units(pool.resources), parse_where(pool.where, "where") if pool.where else ())


def host_document(spec: HostSpec) -> dict[str, Any]:
    optional = {
        "reserved": _as_text(spec.reserved),
        "overcommit": {name: str(from_thousandths(ratio)) for name, ratio in spec.overcommit.items()},
        "labels": dict(spec.labels),
        "images": list(spec.images),
        "cells": [_as_text(cell) for cell in spec.cells],
    }
    return {"name": spec.name, "resources": _as_text(spec.resources)} | {k: v for k, v in optional.items() if v}


def pool_document(spec: PoolSpec) -> dict[str, Any]:
    where = {"where": selector_form(spec.where)} if spec.where else {}
    return {"name": spec.name, "resources": _as_text(spec.resources), **where}


def _in_units(amounts: Mapping[str, Amount]) -> Amounts:
    return {name: int(amount * units_per_whole(name)) for name, amount in amounts.items()}


def _as_text(amounts: Amounts) -> dict[str, str]:
    return {name: to_text(name, units) for name, units in amounts.items()}
