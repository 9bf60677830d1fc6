"""Time the kernel alone: choosing a host for one instance, in small and large shards, empty and nearly full."""

import argparse
import statistics
import time
from collections.abc import Mapping
from random import Random

from scheduler.model.booking import book, unbook
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.requests import Grant, Member, RequestSpec
from scheduler.placement import kernel
from scheduler.placement.table import HostTable

_GIB = 2**30
_HOST = {"cpu": 64_000, "memory": 256 * _GIB}
_PLAIN = [{"cpu": cpu * 1000, "memory": cpu * ratio * _GIB} for cpu in (1, 2, 4, 8, 16) for ratio in (1, 2, 4)]
_WITH_GPUS = [shape | {"gpu": (250, 470, 810, 1000, 2000)[number // 3]} for number, shape in enumerate(_PLAIN)]
_WORKLOADS = {
    "one shape": (_HOST, _PLAIN[4:5]),
    "15 shapes": (_HOST, _PLAIN),
    "15 GPU shapes": (_HOST | {"gpu": 8000}, _WITH_GPUS),
}
_TIMED = 3_000


class _Shard:
    def __init__(self, hosts: int, resources: dict[str, int], shapes: list[dict[str, int]]) -> None:
        self.table, self._random = HostTable(), Random(1)
        self._specs = [RequestSpec("x", (Member(dict(sorted(shape.items()))),)) for shape in shapes]
        self._standing: list[tuple[RequestSpec, tuple[Grant, ...]]] = []
        for number in range(hosts):
            self.table.put(Host(HostRecord(HostSpec(f"h{number}", resources), number), Usage(), 0))

    def place(self) -> float:
        """Returns the CPU time of the choice, in microseconds."""
        spec = self._random.choice(self._specs)
        started = time.thread_time_ns()
        grants = kernel.plan(self.table, spec)
        spent = time.thread_time_ns() - started
        if grants:
            self._apply(book(self.table.hosts, spec, grants))
            self.table.packer.learn(spec)
            self._standing.append((spec, grants))
        return spent / 1000

    def release(self) -> None:
        standing, index = self._standing, self._random.randrange(len(self._standing))
        standing[index], standing[-1] = standing[-1], standing[index]
        self._apply(unbook(self.table.hosts, *standing.pop()))

    def fill(self, share: float) -> None:
        for _ in range(40 * len(self.table.hosts) // 1000):
            if any(1 - column.free.sum() / column.capacity.sum() >= share for column in self.table.columns.values()):
                return
            for _ in range(1000):
                self.place()

    def _apply(self, usages: Mapping[str, Usage]) -> None:
        for name, usage in usages.items():
            self.table.put(Host(self.table.hosts[name].record, usage, 0))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.kernel", description=__doc__)
    parser.add_argument("--hosts", type=int, nargs="+", default=[3_000, 33_000], metavar="N")
    parser.add_argument("--workloads", nargs="+", choices=_WORKLOADS, default=list(_WORKLOADS))
    options = parser.parse_args()
    for workload in options.workloads:
        for hosts in options.hosts:
            shard = _Shard(hosts, *_WORKLOADS[workload])
            _show(f"{workload}, {hosts:,} hosts, from cold", [shard.place() for _ in range(_TIMED // 3)])
            _show(f"{workload}, {hosts:,} hosts, empty", [shard.place() for _ in range(_TIMED)])
            shard.fill(0.95)
            times = []
            for _ in range(3 * _TIMED):
                shard.release()
                times.append(shard.place())
            _show(f"{workload}, {hosts:,} hosts, 95% full", times[-_TIMED:])


def _show(case: str, times: list[float]) -> None:
    figures = f"median {statistics.median(times):.0f}, mean {statistics.fmean(times):.0f}, longest {max(times):.0f}"
    print(f"{case:<42}{figures} µs", flush=True)


if __name__ == "__main__":
    main()
