"""What the cluster still completes at ten times the load that it can serve, with its replicas under a memory cap.

Load is requests per second, each for one instance, sent --batch to a call. The best rate is the highest that clients
who wait for each answer reach, at any of several concurrencies, earlier in the same run. Then calls arrive on a
schedule at --times that rate, and ignore Retry-After. The generator shares the cores with the servers, so the
multiple that counts is what it really sent. Meanwhile each replica is probed, and releases are made.

With --batch 1, sending ten times the best rate takes a core or more by itself. On a small machine the run then reports
the smaller multiple that it reached, as a shortfall.

The cap is the kernel's limit on each replica's data segment (RLIMIT_DATA): an allocation past it fails.
"""

import argparse
import http.client
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, field
from pathlib import Path

import psutil

from bench.load import SERIAL, LoadFailed, encode_call, offer, send_all
from bench.site import HOST_RESOURCES, REQUEST_RESOURCES, cpu_seconds, placing_calls
from ring.errors import Fault
from ringyard import Client, RingyardError
from ringyard.local.cluster import LocalCluster
from ringyard.local.process import LOOPBACK

_MIB = 2**20
_HOST_SCALE = 100  # Room never runs out, so that no refusal is cheaper for want of it.
_REQUESTS_IN_FLIGHT_PER_REPLICA = (50, 200, 800)
_CONNECTIONS_PER_REPLICA = 2000
_LEAST_CONNECTIONS_PER_REPLICA = 200
_WATCH_SECONDS = 0.25
_SCHEDULE_MARGIN = 1.03  # So that a generator which ends a little behind has still sent the whole multiple.
_LEAST_SHARE = 0.7
_MOST_GROWTH = 1.1


@dataclass(frozen=True)
class Method:
    replicas: int
    hosts: int
    batch: int
    times: float
    seconds: float
    step_seconds: float
    cap_mib: int


@dataclass
class Watch:
    """What was seen beside the load."""

    largest_replica_mib: list[float] = field(default_factory=list)
    statuses: Counter[str] = field(default_factory=Counter)
    slowest_seconds: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Figures:
    best_per_second: float
    offered_times: float
    completed_share: float
    statuses: dict[int, int]
    served_p50_seconds: float
    cpu_seconds: dict[str, float]
    mib_by_quarter: list[float]
    side_calls: dict[str, int]
    slowest_side_call_seconds: dict[str, float]
    epochs: tuple[int, int]
    acknowledged: int
    stored: int
    audit_status: int


def measure(method: Method, folder: Path) -> Figures:
    with LocalCluster(folder, method.replicas) as cluster, Client(cluster.urls) as client:
        for replica in cluster.replicas.values():
            resource.prlimit(replica.pid, resource.RLIMIT_DATA, (method.cap_mib * _MIB,) * 2)
        room = {name: amount * _HOST_SCALE for name, amount in HOST_RESOURCES.items()}
        client.put_hosts([{"name": f"n{number}", "resources": room} for number in range(method.hosts)])
        ports, call = [replica.port for replica in cluster.replicas.values()], _call(method.batch)
        spares = [f"spare-{number}" for number in range(int(method.seconds / _WATCH_SECONDS) + 1)]
        send_all(ports, placing_calls(spares), method.replicas).require_only(201)
        first_epoch = client.get_cluster().epoch

        best, acknowledged = 0.0, len(spares)
        for in_flight in _REQUESTS_IN_FLIGHT_PER_REPLICA:
            clients = max(1, in_flight // method.batch) * method.replicas
            step = offer(ports, call, clients, method.step_seconds, None)
            best, acknowledged = max(best, step.placed_in_time / method.step_seconds), acknowledged + step.placed
            print(f"{clients} clients: {step.placed_in_time / method.step_seconds:,.0f}/s", file=sys.stderr)
        if not best:
            raise LoadFailed("nothing was placed")

        connections = max(_CONNECTIONS_PER_REPLICA // method.batch, _LEAST_CONNECTIONS_PER_REPLICA) * method.replicas
        calls_per_second = _SCHEDULE_MARGIN * method.times * best / method.batch
        stop = threading.Event()
        with ThreadPoolExecutor(1) as pool, cpu_seconds(cluster) as spent:
            watching = pool.submit(_watch, cluster, spares, stop)
            try:
                flood = offer(ports, call, connections, method.seconds, calls_per_second)
            finally:
                stop.set()
        watch = watching.result()
        audit = [sys.executable, "-m", "ringyard", "audit", "--url", cluster.urls[0]]
        return Figures(
            best_per_second=best,
            offered_times=flood.sent * method.batch / method.seconds / best,
            completed_share=flood.placed_in_time / method.seconds / best,
            statuses=dict(flood.statuses),
            served_p50_seconds=statistics.median(flood.served_seconds or [0]),
            cpu_seconds=spent,
            mib_by_quarter=_highest_by_quarter(watch.largest_replica_mib),
            side_calls=dict(watch.statuses),
            slowest_side_call_seconds=watch.slowest_seconds,
            acknowledged=acknowledged + flood.placed - watch.statuses["release 204"],
            stored=sum(int(host.used["cpu"]) for host in client.list_hosts()) // REQUEST_RESOURCES["cpu"],
            audit_status=subprocess.run(audit, stdout=sys.stderr, check=False).returncode,
            epochs=(first_epoch, client.get_cluster().epoch),
        )


def shortfalls(method: Method, figures: Figures) -> list[str]:
    _, settled, _, last = figures.mib_by_quarter
    met = {
        f"less than {method.times:g} times the best rate was offered": figures.offered_times >= method.times,
        f"less than {_LEAST_SHARE:.0%} of the best rate was completed": figures.completed_share >= _LEAST_SHARE,
        "a call was neither served nor refused with 429": set(figures.statuses) <= {200, 201, 429},
        "memory grew by more than a tenth after the second quarter": last <= _MOST_GROWTH * settled,
        "a probe or a release failed": set(figures.side_calls) == {"probe 200", "release 204"},
        "the ring changed": figures.epochs[0] == figures.epochs[1],
        "the ledger does not hold exactly what was acknowledged": figures.stored == figures.acknowledged,
        "the audit failed": figures.audit_status == 0,
    }
    return [shortfall for shortfall, passed in met.items() if not passed]


def _call(batch: int) -> bytes:
    requests = [{"id": f"{SERIAL}-{number}", "resources": REQUEST_RESOURCES} for number in range(batch)]
    if batch == 1:
        return encode_call("POST", "/v1/requests", requests[0])
    return encode_call("POST", "/v1/batch", {"requests": requests})


def _watch(cluster: LocalCluster, spares: list[str], stop: threading.Event) -> Watch:
    watch, replicas = Watch(), list(cluster.replicas.values())
    for turn, spare in enumerate(spares):
        if stop.wait(_WATCH_SECONDS):
            break
        watch.largest_replica_mib.append(max(psutil.Process(each.pid).memory_info().rss for each in replicas) / _MIB)
        for kind, verb, path in (("probe", "GET", "/readyz"), ("release", "DELETE", f"/v1/requests/{spare}")):
            began = time.perf_counter()
            with closing(http.client.HTTPConnection(LOOPBACK, replicas[turn % len(replicas)].port, timeout=30)) as link:
                link.request(verb, path)
                watch.statuses[f"{kind} {link.getresponse().status}"] += 1
            watch.slowest_seconds[kind] = max(watch.slowest_seconds.get(kind, 0), time.perf_counter() - began)
    return watch


def _highest_by_quarter(samples: list[float]) -> list[float]:
    if len(samples) < 4:
        raise LoadFailed("too few samples of memory; give more --seconds")
    return [round(max(samples[len(samples) * n // 4 : len(samples) * (n + 1) // 4]), 1) for n in range(4)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--replicas", type=int, default=3)
    parser.add_argument("--hosts", type=int, default=1000)
    parser.add_argument("--batch", type=int, default=20, help="requests in a call; 1 uses POST /v1/requests")
    parser.add_argument("--times", type=float, default=10, help="the load, as a multiple of the best rate")
    parser.add_argument("--seconds", type=float, default=40, help="how long the overload lasts")
    parser.add_argument("--step-seconds", type=float, default=5, help="how long each try for the best rate lasts")
    parser.add_argument("--cap-mib", type=int, default=512, help="each replica's memory cap")
    method = Method(**vars(parser.parse_args()))
    if min(asdict(method).values()) <= 0:
        parser.error("every value must be above 0")
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    try:
        with tempfile.TemporaryDirectory(prefix="ringyard-overload-") as folder:
            figures = measure(method, Path(folder))
    except (LoadFailed, Fault, RingyardError, OSError) as error:
        print(f"the run cannot be counted: {error}", file=sys.stderr)
        return 1
    missed = shortfalls(method, figures)
    print(json.dumps({"method": asdict(method), **asdict(figures), "shortfalls": missed}, indent=2))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
