"""The trace formats, by the name that `--format` takes."""

from collections.abc import Callable, Sequence
from pathlib import Path

from ringyard.replay.alibaba import read_alibaba_gpu
from ringyard.replay.huawei import read_huawei_topology
from ringyard.replay.trace import Trace
from scheduler.errors import Invalid
from scheduler.names import shown

FORMATS: dict[str, Callable[[Sequence[Path]], Trace]] = {
    "alibaba-gpu": read_alibaba_gpu,
    "huawei-topology": read_huawei_topology,
}
DEFAULT_FORMAT = "alibaba-gpu"
SWF = "swf"
ONLY_SIMULATED = ("huawei-east", "csv", SWF)
"""Their requests depart, which a replay on a cluster does not do."""


def likely_format(paths: Sequence[Path]) -> str:
    return SWF if all(path.name.lower().endswith((".swf", ".swf.gz")) for path in paths) else DEFAULT_FORMAT


def read_trace(format_name: str, paths: Sequence[Path]) -> Trace:
    if format_name in ONLY_SIMULATED:
        raise Invalid(f"--format: {format_name} has departures, which only --simulate can replay")
    if format_name not in FORMATS:
        raise Invalid(f"--format: {shown(format_name)} is not a trace format; use {', '.join(FORMATS)}")
    return FORMATS[format_name](paths)
