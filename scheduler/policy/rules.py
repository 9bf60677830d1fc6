"""Compiled rules, and the variables that they can read.

Every number that a rule reads is a decimal, as in JSON, and amounts are cores, bytes or counts.
"""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from cel_expr_python import cel

from scheduler.model.amounts import units_per_whole
from scheduler.model.hosts import HOST_LABEL, Host
from scheduler.model.requests import RequestSpec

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


Reads = Mapping[str, tuple[str, ...] | None]
"""The variables that a rule reads, each with the keys that it looks up, or None if it takes the whole."""
Inputs = dict[str, Any]

_REMEMBERED = 1_024
_LONGEST_KEY_BYTES = 2_048
_MISSING = re.compile(r'Key not found in map : "(.*)"', re.DOTALL)
_ERROR = cel.Type.ERROR

fingerprint = msgspec.msgpack.Encoder().encode


class Failed(NamedTuple):
    """The answer of a rule that has none, most often for want of a reading."""

    cause: str


class CompiledRule:
    """A compiled CEL rule. It is given only the values that it reads, and its results are memoised."""

    def __init__(self, program: cel.Expression, reads: Reads) -> None:
        self.reads = reads
        self.reads_usage = not OF_USAGE.isdisjoint(reads)
        self.evaluations = 0
        self._program = program
        self._of_host = [(name, OF_HOST[name].value, keys) for name, keys in reads.items() if name in OF_HOST]
        self._of_request = [(name, OF_REQUEST[name].value, keys) for name, keys in reads.items() if name in OF_REQUEST]
        self.reads_request = bool(self._of_request)
        self.reads_site = SITE in reads or NOW in reads
        self._answers: dict[bytes, object] = {}

    def request_inputs(self, spec: RequestSpec) -> Inputs:
        return {name: _part(value(spec), keys) for name, value, keys in self._of_request}

    def site_inputs(self, site: Mapping[str, object], wall_time: float) -> Inputs:
        """`now` moves in whole seconds, so that an answer stands for one."""
        inputs: Inputs = {}
        if SITE in self.reads:
            inputs[SITE] = _part(site, self.reads[SITE])
        if NOW in self.reads:
            inputs[NOW] = int(wall_time)
        return inputs

    def host_inputs(self, host: Host, metrics: Mapping[str, object]) -> Inputs:
        inputs = {name: _part(value(host), keys) for name, value, keys in self._of_host}
        if METRICS in self.reads:
            inputs[METRICS] = _part(metrics, self.reads[METRICS])
        return inputs

    def answer(self, inputs: Inputs) -> object:
        """A bool, a number or `Failed`; or whatever else a reading that is passed through may be."""
        key = fingerprint(inputs)
        answer = self._answers.get(key)
        if answer is None:
            answer = self._evaluate(inputs)
            if len(self._answers) >= _REMEMBERED:
                self._answers.clear()
            if len(key) <= _LONGEST_KEY_BYTES:
                self._answers[key] = answer
        return answer

    def _evaluate(self, inputs: Inputs) -> object:
        self.evaluations += 1
        if NOW in inputs:
            inputs = inputs | {NOW: datetime.fromtimestamp(inputs[NOW], UTC)}
        try:
            result = self._program.eval(data=inputs)
            if result.type() != _ERROR:
                value = result.value()
                return value if isinstance(value, bool | int | float) else Failed(f"it gives {result.type().name()}")
            cause = str(result.value())
        except RuntimeError as error:  # Such as the library's own bound on the rounds of loops.
            cause = str(error)
        missing = _MISSING.search(cause)
        return Failed(f"{missing[1][:200]} is missing" if missing else cause.partition(": ")[2][:200])


def _part(value: Any, keys: tuple[str, ...] | None) -> object:
    return value if keys is None else {key: value[key] for key in keys if key in value}
