"""The formats that a simulation reads, by the name that `--format` takes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ringyard.replay.formats import SWF
from ringyard.replay.simulation import public_traces
from ringyard.replay.simulation.own_trace import read_own_trace
from ringyard.replay.simulation.workload import Workload
from scheduler.errors import Invalid
from scheduler.names import shown

_READERS: dict[str, Callable[[Sequence[Path]], Workload]] = {
    "alibaba-gpu": public_traces.alibaba_gpu,
    "huawei-topology": public_traces.huawei_topology,
    "huawei-east": public_traces.huawei_east,
    "csv": read_own_trace,
}


def read_workload(format_name: str, paths: Sequence[Path]) -> Workload:
    if format_name not in _READERS:
        raise Invalid(f"--format: {shown(format_name)} is not a trace format; use {', '.join([*_READERS, SWF])}")
    return _READERS[format_name](paths)
