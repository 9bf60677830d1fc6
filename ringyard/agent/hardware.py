"""Find what this machine has: its processor, cores, memory, disks, NUMA cells and GPUs."""

import os
import platform
import re
import shutil
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

import psutil

from ringyard.agent.programs import SourceFailed, output_of

_MEBIBYTE = 2**20
_NODE_MEMORY = re.compile(r"MemTotal:\s*([0-9]+) kB")
_GPU_FIELDS = "index,uuid,pci.bus_id,memory.total,memory.used,utilization.gpu,name"
_SECTOR_BYTES = 512  # In sysfs, whatever the device's own.
_VENDORS = {"GenuineIntel": "Intel", "AuthenticAMD": "AMD"}


@dataclass(frozen=True)
class Cell:
    node: int
    cpus: tuple[int, ...]
    memory: int
    gpus: int = 0


@dataclass(frozen=True)
class Gpu:
    index: int
    uuid: str
    node: int
    memory: int | None
    memory_used: int | None = None
    busy: float | None = None
    model: str = ""


@dataclass(frozen=True)
class Hardware:
    cpus: tuple[int, ...]
    memory: int
    disk: int
    cells: tuple[Cell, ...] = ()
    """Empty unless there are several."""
    gpus: tuple[Gpu, ...] = ()
    """In the driver's order."""
    machine_id: str = ""
    architecture: str = ""
    largest_disk: int = 0
    """The size of the largest drive; 0 if none is known."""


@dataclass(frozen=True)
class Processor:
    vendor: str = ""
    model: str = ""


def find_hardware(disk: Path, gpus: tuple[Gpu, ...], root: Path = Path("/")) -> Hardware:
    """Only the cores that this process may use count, so an agent can be given part of a machine."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cpus = tuple(sorted(os.sched_getaffinity(0)) if has_affinity else range(os.cpu_count() or 1))
    space = psutil.disk_usage(str(disk))
    return Hardware(
        cpus,
        _whole_mebibytes(psutil.virtual_memory().total),
        _whole_mebibytes(space.total),
        in_order_of_gpus(find_cells(cpus, root), gpus),
        gpus,
        _text_of(root / "etc/machine-id"),
        platform.machine(),
        find_largest_disk(root),
    )


def find_largest_disk(root: Path) -> int:
    """Only fixed drives count. Loop devices, arrays and logical volumes have no `device`."""
    drives = (each for each in (root / "sys/block").glob("*") if (each / "device").exists())
    sizes = (_text_of(drive / "size") for drive in drives if _text_of(drive / "removable") != "1")
    return max((int(size) * _SECTOR_BYTES for size in sizes if size.isdecimal()), default=0)


async def find_processor() -> Processor:
    """From `lscpu`, which also knows the names of ARM's parts. Raises `SourceFailed` if it does not answer."""
    if not shutil.which("lscpu"):
        return Processor()
    lines = (line.partition(":") for line in (await output_of(["env", "LC_ALL=C", "lscpu"])).splitlines())
    fields = {name.strip(): " ".join(value.split()) for name, _, value in reversed(list(lines))}  # The first wins.
    vendor, model = fields.get("Vendor ID", ""), fields.get("Model name", "")
    return Processor(_VENDORS.get(vendor, vendor), "" if model == "-" else model)


def find_cells(cpus: tuple[int, ...], root: Path) -> tuple[Cell, ...]:
    cells = []
    for folder in (root / "sys/devices/system/node").glob("node[0-9]*"):
        memory = _NODE_MEMORY.search(_text_of(folder / "meminfo"))
        usable = tuple(sorted(_cpu_list(_text_of(folder / "cpulist")).intersection(cpus)))
        if usable and memory:
            cells.append(Cell(int(folder.name.removeprefix("node")), usable, _whole_mebibytes(int(memory[1]) * 1024)))
    return tuple(sorted(cells, key=lambda cell: cell.node)) if len(cells) > 1 else ()


def in_order_of_gpus(cells: tuple[Cell, ...], gpus: tuple[Gpu, ...]) -> tuple[Cell, ...]:
    """The cells, ordered so that numbering the devices through them gives the driver's numbers, as the cluster does.

    A node whose devices are not consecutive is divided into one cell for each run of them.
    """
    runs = [(node, len(list(run))) for node, run in groupby(gpu.node for gpu in gpus)]
    nodes, by_node = [node for node, _ in runs], {cell.node: cell for cell in cells}
    if not by_node.keys() >= set(nodes):
        return cells
    ordered = []
    for at, (node, count) in enumerate(runs):
        whole, part, parts = by_node[node], nodes[:at].count(node), nodes.count(node)
        cpus = whole.cpus[part * len(whole.cpus) // parts : (part + 1) * len(whole.cpus) // parts]
        ordered.append(replace(whole, cpus=cpus, memory=_whole_mebibytes(whole.memory // parts), gpus=count))
    ordered += [cell for cell in cells if cell.node not in nodes]
    return tuple(sorted(ordered, key=lambda cell: cell.node) if nodes == sorted(nodes) else ordered)


async def find_gpus(root: Path = Path("/")) -> tuple[Gpu, ...]:
    """NVIDIA's devices, with their use. Raises `SourceFailed` if their tool is there but does not answer."""
    if not shutil.which("nvidia-smi"):
        return ()
    text = await output_of(["nvidia-smi", f"--query-gpu={_GPU_FIELDS}", "--format=csv,noheader,nounits"])
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("WARNING")]
    try:
        gpus = [_gpu(line, root) for line in lines]
    except ValueError:
        raise SourceFailed(f"nvidia-smi gave an answer that cannot be read: {text[:200]!r}") from None
    return tuple(sorted(gpus, key=lambda gpu: gpu.index))


def _gpu(line: str, root: Path) -> Gpu:
    index, uuid, address, *figures = (part.strip() for part in line.split(","))
    if not uuid.startswith("GPU-"):  # Such as "[Unknown Error]", which would become a job's list of devices.
        raise ValueError(uuid)
    total, used, busy = (int(figure) if figure.isdecimal() else None for figure in figures[:3])  # Or "[N/A]".
    domain, _, rest = address.lower().partition(":")
    node = _text_of(root / f"sys/bus/pci/devices/{domain[-4:]}:{rest}/numa_node")  # The tool pads the domain.
    return Gpu(
        int(index),
        uuid,
        int(node) if node.isdecimal() else 0,
        total and total * _MEBIBYTE,
        used and used * _MEBIBYTE,
        busy and busy / 100,
        ", ".join(figures[3:]),
    )


def _cpu_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    spans = re.findall(r"([0-9]+)(?:-([0-9]+))?", text)
    return {cpu for first, final in spans for cpu in range(int(first), int(final or first) + 1)}


def _whole_mebibytes(size: int) -> int:
    return size - size % _MEBIBYTE


def _text_of(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
