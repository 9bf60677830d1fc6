"""How much longer a set with rules takes than a plain request for as many instances, in one run.

Both are 500 instances, sent one at a time over HTTP to three replicas on ZooKeeper, and released before the next.
The two kinds take turns. Hosts have 64 cpu and 256Gi, 20 to a rack, in four zones, and are partly filled first.
"""

import argparse
import statistics
import sys
import tempfile
from collections import Counter
from pathlib import Path
from random import Random
from typing import Any

from bench import site
from bench.load import LoadFailed, encode_call, send_all
from bench.targets import Target
from ringyard import Client
from ringyard.local.cluster import LocalCluster

_HOSTS_IN_RACK, _ZONES = 20, 4
_WARM_UP = 5
_REQUESTS: dict[str, dict[str, Any]] = {
    "plain": {"count": 500, "resources": site.REQUEST_RESOURCES},
    "set": {
        "members": [
            {"name": "db", "count": 20, "resources": {"cpu": 8, "memory": "32Gi"}},
            {"name": "cache", "count": 80, "resources": {"cpu": 4, "memory": "16Gi"}},
            {"name": "web", "count": 400, "resources": site.REQUEST_RESOURCES},
        ],
        "constraints": [
            {"type": "apart", "by": "rack", "members": ["db"]},
            {"type": "apart", "by": "host", "members": ["cache"]},
            {"type": "together", "by": "zone"},
        ],
    },
}


def measure(cluster: LocalCluster, client: Client, hosts: int, rounds: int) -> dict[str, list[float]]:
    described = site.standard_hosts(hosts)
    for number, host in enumerate(described):
        rack = number // _HOSTS_IN_RACK
        host["labels"] = {"rack": f"r{rack}", "zone": f"z{rack % _ZONES}"}
    client.put_hosts(described)
    labels = {host["name"]: host["labels"] | {"host": host["name"]} for host in described}
    random = Random(1)
    for _ in range(hosts // 500):  # So that hosts differ, as they do in use.
        resources: dict[str, int | str] = {"cpu": random.randint(1, 16), "memory": f"{random.randint(1, 64)}Gi"}
        client.submit(count=1000, resources=resources, strategy="spread")

    ports = [replica.port for replica in cluster.replicas.values()]
    seconds: dict[str, list[float]] = {kind: [] for kind in _REQUESTS}
    for number in range(_WARM_UP + rounds):
        for kind, request in _REQUESTS.items():
            id = f"{kind}-{number}"
            outcome = send_all(
                [ports[number % len(ports)]], [encode_call("POST", "/v1/requests", {"id": id, **request})], 1
            )
            outcome.require_only(201)
            seconds[kind] += outcome.latencies_seconds
            placed = client.get_request(id)
            if kind == "set":
                _check([(instance.member, labels[instance.host]) for instance in placed.instances])
            client.release(placed)
    return {kind: times[_WARM_UP:] for kind, times in seconds.items()}


def _check(instances: list[tuple[str, dict[str, str]]]) -> None:
    def values(member: str | None, label: str) -> Counter[str]:
        return Counter(labels[label] for name, labels in instances if member in (None, name))

    if (len(instances), len(values("db", "rack")), len(values("cache", "host")), len(values(None, "zone"))) != (
        500,
        20,
        80,
        1,
    ):
        raise LoadFailed("the set was placed against its rules")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sets", description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000, metavar="N")
    parser.add_argument("--rounds", type=int, default=40, metavar="N")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, LocalCluster(Path(folder)) as cluster, Client(cluster.urls) as client:
        medians = {
            kind: statistics.median(times)
            for kind, times in measure(cluster, client, options.hosts, options.rounds).items()
        }
    print(f"{options.hosts:,} hosts, medians of {options.rounds}: plain {medians['plain'] * 1000:.1f} ms, ", end="")
    print(f"set {medians['set'] * 1000:.1f} ms")
    target = Target("time for the set, over a plain request's", medians["set"] / medians["plain"], 10, at_least=False)
    print(target)
    sys.exit(0 if target.met else 1)


if __name__ == "__main__":
    main()
