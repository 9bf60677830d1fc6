"""A cluster under measurement, its standard workload, and its use of processor time.

The replicas have default settings, and a real ZooKeeper with fsync on.
"""

import itertools
import os
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from bench.load import LoadFailed, Outcome, encode_call, send_all
from ringyard import Client
from ringyard.local.cluster import LocalCluster


@contextmanager
def cpu_seconds(cluster: LocalCluster) -> Iterator[dict[str, float]]:
    """Yield a map, filled on leaving, from each process's name to the seconds that it ran meanwhile."""
    pids = {each.name: each.pid for each in cluster.processes if each.running} | {"load generator": os.getpid()}
    before = {name: _seconds_so_far(pid) for name, pid in pids.items()}
    spent: dict[str, float] = {}
    yield spent
    spent.update({name: _seconds_so_far(pid) - before[name] for name, pid in pids.items()})


def _seconds_so_far(pid: int) -> float:
    times = psutil.Process(pid).cpu_times()
    return times.user + times.system


HOST_RESOURCES = {"cpu": 64, "memory": 256 * 2**30}
REQUEST_RESOURCES = {"cpu": 2, "memory": 4 * 2**30}
SMALL_RESOURCES = {"cpu": "250m", "memory": 2**29}
REQUESTS_IN_HOST = min(HOST_RESOURCES[name] // amount for name, amount in REQUEST_RESOURCES.items())


def standard_hosts(count: int) -> list[dict[str, Any]]:
    return [{"name": f"n{number}", "resources": HOST_RESOURCES} for number in range(count)]


def placing_calls(ids: Iterable[str]) -> list[bytes]:
    return [encode_call("POST", "/v1/requests", {"id": id, "resources": REQUEST_RESOURCES}) for id in ids]


def recount(client: Client, acknowledged_ids: Sequence[str]) -> None:
    """Each acknowledged request is stored once and no other is; the hosts report just that, within capacity."""
    requests = list(client.list_requests())
    if sorted(request.id for request in requests if len(request.instances) == 1) != sorted(acknowledged_ids):
        raise LoadFailed(f"the {len(requests)} stored requests are not the {len(acknowledged_ids)} acknowledged")
    instances = Counter(instance.host for request in requests for instance in request.instances)
    for host in client.list_hosts():
        count = instances.pop(host.name, 0)
        if count > REQUESTS_IN_HOST or any(
            host.used.get(name, 0) != count * n for name, n in REQUEST_RESOURCES.items()
        ):
            raise LoadFailed(f"{host.name} has {count} instances, and reports {host.used} in use")
    if instances:
        raise LoadFailed(f"instances are on unknown hosts: {sorted(instances)[:5]}")


def check_instances(client: Client, small: int, ordinary: int = 0) -> None:
    """The hosts report the memory of just so many instances, and none is past its capacity."""
    hosts = list(client.list_hosts())
    expected = small * 2**29 + ordinary * REQUEST_RESOURCES["memory"]
    if (used := sum(host.used["memory"] for host in hosts)) != expected:
        raise LoadFailed(f"the hosts report {used} bytes in use, not {expected}")
    if any(amount > host.capacity[name] for host in hosts for name, amount in host.used.items()):
        raise LoadFailed("a host is past its capacity")


CLIENTS = 32
BATCH, BATCH_CLIENTS = 250, 6
_LIMIT_SECONDS = 1800


@dataclass(frozen=True)
class Measured:
    outcome: Outcome
    cpu_seconds: dict[str, float]

    def server_microseconds(self, count: int) -> float:
        """The processor time of the replicas and ZooKeeper, for each of `count` things."""
        return sum(seconds for name, seconds in self.cpu_seconds.items() if name != "load generator") * 1e6 / count

    def figures(self, count: int, leader: str) -> dict[str, float]:
        """The rate, and where the processor time of each of `count` requests went."""
        replicas = {name: each * 1e6 / count for name, each in self.cpu_seconds.items() if re.fullmatch(r"r\d+", name)}
        return {
            "per_second": count / self.outcome.seconds,
            "cpu_us": self.server_microseconds(count),
            "leader_us": replicas.pop(leader),
            "each_other_us": sum(replicas.values()) / max(len(replicas), 1),
        }


class Site:
    def __init__(self, cluster: LocalCluster, client: Client, folder: Path) -> None:
        self.cluster, self.client, self.folder = cluster, client, folder
        self._numbers = itertools.count()

    def new_ids(self, count: int) -> list[str]:
        return [f"job-{number}" for number in itertools.islice(self._numbers, count)]

    def send(self, calls: Sequence[bytes], clients: int = CLIENTS, *, expect: int | None) -> Measured:
        ports = [self.cluster.replicas[name].port for name in self.cluster.live]
        with cpu_seconds(self.cluster) as spent:
            outcome = send_all(ports, calls, clients, _LIMIT_SECONDS)
        if expect:
            outcome.require_only(expect)
        return Measured(outcome, spent)

    def place(self, ids: Iterable[str], clients: int = CLIENTS) -> Measured:
        return self.send(placing_calls(ids), clients, expect=201)

    def place_in_batches(self, requests: Sequence[dict[str, Any]]) -> Measured:
        """Only the batches' own status is checked here, so the caller must recount."""
        parts = (requests[first : first + BATCH] for first in range(0, len(requests), BATCH))
        return self.send(
            [encode_call("POST", "/v1/batch", {"requests": part}) for part in parts], BATCH_CLIENTS, expect=200
        )


@contextmanager
def running_site(hosts: int, replicas: int = 3, flags: Mapping[str, str] | None = None) -> Iterator[Site]:
    with (
        tempfile.TemporaryDirectory(prefix="ringyard-bench-") as folder,
        LocalCluster(Path(folder), replicas, flags=flags) as cluster,
        Client(cluster.urls) as client,
    ):
        progress(f"{hosts:,} hosts; " + ", ".join(f"{each.name} is pid {each.pid}" for each in cluster.processes))
        client.put_hosts(standard_hosts(hosts))
        yield Site(cluster, client, Path(folder))


def release_call(id: str) -> bytes:
    return encode_call("DELETE", f"/v1/requests/{id}")


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
