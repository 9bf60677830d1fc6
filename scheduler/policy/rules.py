"""A compiled rule. It is given only the values that it reads, and its answer for the same values is remembered."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from cel_expr_python import cel

from scheduler.hosts import Host
from scheduler.policy.variables import METRICS, NOW, OF_HOST, OF_REQUEST, OF_USAGE, SITE
from scheduler.requests import RequestSpec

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


class Rule:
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
