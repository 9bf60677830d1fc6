"""Restore, back up and audit ledgers of two sizes on a real ZooKeeper, the last two under load.

    python -m bench.backup [--hosts 100000] [--requests 1000000]

It fails if a record costs over twice as much as in a ledger a tenth the size, or if a replica leaves the ring.
"""

import argparse
import asyncio
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgpack
import psutil

from coordinator.backup.kinds import HOSTS, REQUESTS
from ring import codec
from ringyard import AsyncClient
from ringyard.backup.file_format import write_frames
from ringyard.local.cluster import LocalCluster
from scheduler.model.hosts import HostRecord, HostSpec
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec, Route

_CLIENTS = 8
_MOST_GROWTH = 2.0
_SAMPLE_SECONDS = 0.1


@dataclass
class Figures:
    seconds: float = 0.0
    command_bytes: int = 0
    replica_bytes: int = 0
    calls: int = 0
    slowest_call: float = 0.0


def _ledger(hosts: int, requests: int) -> Iterator[bytes]:
    member, share = Member({"cpu": 1000, "memory": 2**30}), -(-requests // hosts) + _CLIENTS
    resources = {resource: amount * share for resource, amount in member.resources.items()}
    for number in range(hosts):
        spec = HostSpec(f"host-{number:07}", resources, labels={"rack": f"r{number // 40}"})
        yield msgpack.packb((HOSTS.noun, codec.to_plain(HostRecord(spec, number))))
    for number in range(requests):
        grants = (Grant(f"host-{number % hosts:07}", 0, 1),)
        record = RequestRecord(RequestSpec(f"job-{number:08}", (member,)), f"{number:027x}", grants, Route(), 0.0)
        yield msgpack.packb((REQUESTS.noun, codec.to_plain(record)))


async def _measure(cluster: LocalCluster, words: list[str], clients: int) -> Figures:
    figures, start = Figures(), time.monotonic()
    replicas = [psutil.Process(replica.pid) for replica in cluster.replicas.values()]
    line = [sys.executable, "-m", "ringyard", *words, "--url", ",".join(cluster.urls)]

    async def load(client: AsyncClient, worker: int) -> None:
        for number in itertools.takewhile(lambda _: not figures.seconds, itertools.count()):
            sent = time.monotonic()
            await client.release(await client.submit(id=f"load-{worker}-{number}", resources={"cpu": 1}))
            figures.calls += 2
            figures.slowest_call = max(figures.slowest_call, time.monotonic() - sent)

    async with AsyncClient(cluster.urls) as client:
        with psutil.Popen(line, stdout=subprocess.DEVNULL) as command:
            loads = asyncio.gather(*(load(client, worker) for worker in range(clients)))
            while command.poll() is None:
                figures.command_bytes = max(figures.command_bytes, command.memory_info().rss)
                figures.replica_bytes = max(figures.replica_bytes, *(each.memory_info().rss for each in replicas))
                await asyncio.sleep(_SAMPLE_SECONDS)
        figures.seconds = time.monotonic() - start
        await loads
    if command.returncode:
        sys.exit(f"{words[0]} exited with {command.returncode}")
    return figures


def _run(hosts: int, requests: int) -> dict[str, float]:
    """Each command's seconds."""
    seconds = {}
    with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder)) as cluster:
        path, ring = Path(folder, "backup"), cluster.replicas["r1"].ready_ring()
        with path.open("w+b") as file:
            write_frames(file, codec.FORMAT, 0, _ledger(hosts, requests))
        for words, clients in ((["restore", str(path)], 0), (["backup", str(path)], _CLIENTS), (["audit"], _CLIENTS)):
            figures = asyncio.run(_measure(cluster, words, clients))
            seconds[words[0]] = figures.seconds
            under_load = f"; {figures.calls:,} calls, the slowest pair {figures.slowest_call:.2f} s" if clients else ""
            print(
                f"{hosts:,} hosts, {requests:,} requests: {words[0]} {figures.seconds:.1f} s; the command "
                f"{figures.command_bytes >> 20} MiB, the largest replica {figures.replica_bytes >> 20} MiB{under_load}",
                flush=True,
            )
        if cluster.replicas["r1"].ready_ring() != ring:
            sys.exit("the ring changed")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--requests", type=int, default=1_000_000)
    size = parser.parse_args()
    small, large = _run(size.hosts // 10, size.requests // 10), _run(size.hosts, size.requests)
    growth = {command: large[command] / small[command] / 10 for command in large}
    print("cost of a record, large over small:", ", ".join(f"{name} {ratio:.2f}" for name, ratio in growth.items()))
    if max(growth.values()) > _MOST_GROWTH:
        sys.exit(f"the target is at most {_MOST_GROWTH:g}")


if __name__ == "__main__":
    main()
