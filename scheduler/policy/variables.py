"""What a rule can read. Every number is a decimal, as in JSON, and amounts are cores, bytes or counts."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from scheduler.amounts import units_per_whole
from scheduler.hosts import HOST_LABEL, Host
from scheduler.requests import RequestSpec

SITE, NOW, METRICS = "site", "now", "host.metrics"

_ANNOTATIONS = msgspec.json.Decoder(float_hook=float)


class Variable(NamedTuple):
    type: str
    value: Callable[[Any], object]


def _numbers(amounts: Mapping[str, int]) -> dict[str, float]:
    return {resource: units / units_per_whole(resource) for resource, units in amounts.items()}


def _used(host: Host) -> dict[str, float]:
    return _numbers(dict.fromkeys(host.spec.resources, 0) | host.usage.amounts)


def _free(host: Host) -> dict[str, float]:
    used = host.usage.amounts
    return _numbers({name: max(units - used.get(name, 0), 0) for name, units in host.spec.capacity.items()})


def _of_instance(spec: RequestSpec) -> dict[str, float]:
    most = Counter[str]()
    for member in spec.members:
        most |= Counter(member.resources)
    return _numbers(most)


def _members(spec: RequestSpec) -> list[dict[str, object]]:
    return [
        {
            "name": each.name,
            "count": float(each.count),
            "resources": _numbers(each.resources),
            "shared": _numbers(each.shared),
            "image": each.image,
            "profile": each.profile,
        }
        for each in spec.members
    ]


def _annotations(spec: RequestSpec) -> object:
    return _with_decimals(_ANNOTATIONS.decode(spec.annotations)) if spec.annotations else {}


def _with_decimals(value: object) -> object:
    if isinstance(value, dict):
        return {key: _with_decimals(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_with_decimals, value))
    return float(str(value)) if type(value) is int else value  # By way of text, a huge one is infinite, not an error.


OF_HOST = {
    "host.name": Variable("text", lambda host: host.name),
    "host.labels": Variable("texts by name", lambda host: host.spec.labels | {HOST_LABEL: host.name}),
    "host.images": Variable("texts", lambda host: list(host.spec.images)),
    "host.state": Variable("text", lambda host: host.record.state),
    "host.resources": Variable("amounts", lambda host: _numbers(host.spec.resources)),
    "host.capacity": Variable("amounts", lambda host: _numbers(host.spec.capacity)),
    "host.used": Variable("amounts", _used),
    "host.free": Variable("amounts", _free),
    "host.instances": Variable("number", lambda host: float(host.usage.instances)),
}
OF_USAGE = frozenset({"host.used", "host.free", "host.instances"})
OF_REQUEST = {
    "request.id": Variable("text", lambda spec: spec.id),
    "request.tenant": Variable("text", lambda spec: spec.tenant),
    "request.priority": Variable("number", lambda spec: float(spec.priority)),
    "request.preemptible": Variable("bool", lambda spec: spec.preemptible),
    "request.duration": Variable("number", lambda spec: spec.longest_run),
    "request.count": Variable("number", lambda spec: float(spec.instances)),
    "request.resources": Variable("amounts", _of_instance),
    "request.total": Variable("amounts", lambda spec: _numbers(spec.demand)),
    "request.members": Variable("maps", _members),
    "request.annotations": Variable("map", _annotations),
}
TYPES = {name: each.type for name, each in (OF_HOST | OF_REQUEST).items()} | {METRICS: "map", SITE: "map", NOW: "time"}
