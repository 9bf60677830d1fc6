"""Import inventories of two sizes, as CSV and as xlsx, each into a new cluster on a real ZooKeeper.

    python -m bench.importing [--rows 100000]

It fails if a row costs the command over 1.5 times the CPU time or memory that it does in a file a tenth the size.
What a file of one row takes is subtracted from both, so that the cost of starting does not flatter the large one.
"""

import argparse
import csv
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ringyard import Client
from ringyard.inventory.workbooks import load_openpyxl
from ringyard.local.cluster import LocalCluster

_MOST_GROWTH = 1.5
_MAXRSS_UNIT = 1 if sys.platform == "darwin" else 1024


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def _rows(count: int) -> Iterator[list[object]]:
    yield ["Hostname", "Cores", "RAM (GiB)", "Disk (TB)", "GPUs", "reserved:memory", "Zone", "Rack", "Model", "Serial"]
    for number in range(count):
        size = 1 + number % 4
        amounts = [32 * size, 128 * size, 1.92 * size, 8 if number % 10 == 0 else None, "4Gi"]
        yield [f"host-{number:07}", *amounts, f"z{number % 3}", f"r{number // 40}", f"R{size}50", f"SN{number:09x}"]


def _write(path: Path, count: int) -> None:
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows(_rows(count))
        return
    book = load_openpyxl().Workbook(write_only=True)
    sheet = book.create_sheet()
    for row in _rows(count):
        sheet.append(row)
    book.save(path)


def _import(cluster: LocalCluster, path: Path, count: int) -> Cost:
    # A child's peak memory starts at its parent's, so this process must stay small.
    with multiprocessing.get_context("spawn").Pool(1) as writer:
        writer.apply(_write, (path, count))
    words = [sys.executable, "-m", "ringyard", "import", str(path), "--url", ",".join(cluster.urls)]
    quiet, start = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)], time.monotonic()
    _, status, used = os.wait4(os.posix_spawn(sys.executable, words, os.environ, file_actions=quiet), 0)
    cost = Cost(time.monotonic() - start, used.ru_utime + used.ru_stime, used.ru_maxrss * _MAXRSS_UNIT)
    with Client(cluster.urls) as client:
        stored = sum(replica.hosts or 0 for replica in client.get_cluster().replicas)
    if status or stored != count:
        sys.exit(f"{path.name}: {stored:,} of {count:,} hosts were stored")
    return cost


def _measure(suffix: str, count: int) -> Cost:
    with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder)) as cluster:
        cost = _import(cluster, Path(folder, f"hosts.{suffix}"), count)
    figures = f"{cost.seconds:.1f} s, {cost.cpu_seconds:.1f} s of CPU, {cost.peak_bytes >> 20} MiB"
    print(f"{suffix}, {count:,} rows: {figures}", flush=True)
    return cost


def _usual(suffix: str, count: int) -> Cost:
    """The middle one of three, since the small files differ by no more than one run may from the next."""
    return sorted((_measure(suffix, count) for _ in range(3)), key=lambda cost: cost.cpu_seconds)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rows", type=int, default=100_000)
    rows, worst = parser.parse_args().rows, 0.0
    for suffix in ("csv", "xlsx"):
        costs = [_usual(suffix, 1), _usual(suffix, rows // 10), _measure(suffix, rows)]
        wall, cpu, memory = ((large - one) / (small - one) / 10 for one, small, large in zip(*costs, strict=True))
        print(f"{suffix}, cost of a row, large over small: time {wall:.2f}, CPU {cpu:.2f}, memory {memory:.2f}")
        worst = max(worst, cpu, memory)
    if worst > _MOST_GROWTH:
        sys.exit(f"the target is at most {_MOST_GROWTH:g}")


if __name__ == "__main__":
    main()
