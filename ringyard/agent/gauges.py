"""The built-in readings. One that cannot be taken is left out, so the host drops out of the rules that need it."""

import contextlib
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from ringyard.agent.hardware import Gpu

_SYSTEM = Path("/sys")


@dataclass(frozen=True)
class Counters:
    at: float
    cpu: dict[str, float]
    """Seconds: in all, idle, and idle with I/O outstanding."""
    traffic: dict[str, int]
    """Bytes."""


def read_counters() -> Counters:
    times = psutil.cpu_times()._asdict()
    total = sum(seconds for kind, seconds in times.items() if not kind.startswith("guest"))  # Those are in `user`.
    cpu = {"total": total} | {kind: times[kind] for kind in ("idle", "iowait") if kind in times}
    traffic = {}
    with contextlib.suppress(OSError, NotImplementedError):
        if disks := [each for name, each in psutil.disk_io_counters(perdisk=True).items() if _is_real("block", name)]:
            traffic["disk_read"] = sum(each.read_bytes for each in disks)
            traffic["disk_write"] = sum(each.write_bytes for each in disks)
    cards = psutil.net_io_counters(pernic=True)
    # Bridges, bonds and loopback would count the same bytes again. In a container there is only a virtual card.
    names = [name for name in cards if _is_real("class/net", name)] or [name for name in cards if name != "lo"]
    traffic["network_in"] = sum(cards[name].bytes_recv for name in names)
    traffic["network_out"] = sum(cards[name].bytes_sent for name in names)
    return Counters(time.monotonic(), cpu, traffic)


def _is_real(kind: str, name: str) -> bool:
    return (_SYSTEM / kind / name / "device").exists() or not _SYSTEM.exists()


def rates(before: Counters, now: Counters) -> dict[str, float]:
    readings = {}
    spent = {kind: max(seconds - before.cpu[kind], 0) for kind, seconds in now.cpu.items()}
    if spent["total"]:
        readings["cpu_used"] = max(1 - (spent["idle"] + spent.get("iowait", 0)) / spent["total"], 0)
        if "iowait" in spent:
            readings["iowait"] = min(spent["iowait"] / spent["total"], 1)
    for name, count in now.traffic.items():
        if count >= before.traffic.get(name, count + 1) and now.at > before.at:  # It falls when a device leaves.
            readings[name] = round((count - before.traffic[name]) / (now.at - before.at))
    return readings


def levels(disk: Path) -> dict[str, float]:
    memory = psutil.virtual_memory()
    readings = {
        "load": os.getloadavg()[0] / (os.cpu_count() or 1),
        "memory_used": 1 - memory.available / memory.total,
        "memory_free": memory.available,
    }
    with contextlib.suppress(OSError, ZeroDivisionError):
        space = psutil.disk_usage(str(disk))
        readings |= {"disk_used": space.used / (space.used + space.free), "disk_free": space.free}
    return readings


def gpu_levels(gpus: Sequence[Gpu]) -> dict[str, float]:
    readings = {}
    if gpus and all(gpu.busy is not None for gpu in gpus):
        readings["gpu_used"] = sum(gpu.busy or 0 for gpu in gpus) / len(gpus)
    if gpus and all(gpu.memory and gpu.memory_used is not None for gpu in gpus):
        readings["gpu_memory_used"] = sum(gpu.memory_used or 0 for gpu in gpus) / sum(gpu.memory or 0 for gpu in gpus)
    return readings
