"""A cluster under measurement: replicas with default settings, on a real ZooKeeper with fsync on."""

import itertools
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench import workload
from bench.cpu import cpu_seconds
from bench.load import Outcome, encode_call, send_all
from ringyard import Client
from ringyard.local.cluster import LocalCluster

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
        return self.send(workload.placing_calls(ids), clients, expect=201)

    def place_in_batches(self, requests: Sequence[dict[str, Any]]) -> Measured:
        """Only the batches' own status is checked here, so the caller must recount."""
        parts = (requests[first : first + BATCH] for first in range(0, len(requests), BATCH))
        return self.send(
            [encode_call("POST", "/v1/batch", {"requests": part}) for part in parts], BATCH_CLIENTS, expect=200
        )


@contextmanager
def running_site(hosts: int, replicas: int = 3) -> Iterator[Site]:
    with (
        tempfile.TemporaryDirectory(prefix="ringyard-bench-") as folder,
        LocalCluster(Path(folder), replicas) as cluster,
        Client(cluster.urls) as client,
    ):
        progress(f"{hosts:,} hosts; " + ", ".join(f"{each.name} is pid {each.pid}" for each in cluster.processes))
        client.put_hosts(workload.hosts(hosts))
        yield Site(cluster, client, Path(folder))


def release_call(id: str) -> bytes:
    return encode_call("DELETE", f"/v1/requests/{id}")


def progress(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
