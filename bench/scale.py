"""What a request and the slow operations cost with ten instances on each of very many hosts."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Literal

import psutil

from bench.load import LoadFailed, encode_call
from bench.site import SMALL_RESOURCES, Site, check_instances, progress, running_site
from bench.speed import place_gangs

Filling = Literal["gangs", "singles"]

_INSTANCES_PER_HOST = 10
_SINGLES_PER_STEP = 50_000
_TURNS = 4


def measure_scale(hosts: int, filling: Filling, requests: int) -> dict[str, float]:
    """A request's cost is also measured on an empty cluster with a tenth of the hosts."""
    instances = hosts * _INSTANCES_PER_HOST
    with running_site(hosts) as site:
        epoch = site.client.get_cluster().epoch
        if filling == "gangs":
            place_gangs(site, instances // 1000)
        for first in range(0, instances * (filling == "singles"), _SINGLES_PER_STEP):
            ids = site.new_ids(min(_SINGLES_PER_STEP, instances - first))
            site.place_in_batches([{"id": id, "resources": SMALL_RESOURCES} for id in ids])
            progress(f"  {first + len(ids):,} placed")
        turn = max(requests // _TURNS, 1)
        with running_site(hosts // 10) as empty:
            figures = _costs({"cpu_us": site, "empty_cpu_us": empty}, turn)
        figures |= {f"{kind}_page_ms": _page_ms(site, kind) for kind in ("hosts", "requests")}
        figures["backup_seconds"] = _seconds(lambda: _back_up(site))
        check_instances(site.client, instances, (_TURNS + 1) * turn)
        figures["replica_mb"] = _largest_replica_mb(site)
        if site.client.get_cluster().epoch != epoch:
            raise LoadFailed("a replica lost its place in the ring")
        return figures | _restarts(site)


def _costs(sites: Mapping[str, Site], turn: int) -> dict[str, float]:
    """In turns, so that a change in the machine's speed touches all. The first turn warms up."""
    turns = [
        {name: site.place(site.new_ids(turn)).server_microseconds(turn) for name, site in sites.items()}
        for _ in range(_TURNS + 1)
    ]
    return {name: statistics.mean(each[name] for each in turns[1:]) for name in sites}


def _page_ms(site: Site, kind: str) -> float:
    latencies = site.send([encode_call("GET", f"/v1/{kind}?limit=1000")] * 7, 1, expect=200).outcome.latencies_seconds
    return statistics.median(latencies) * 1000


def _back_up(site: Site) -> None:
    command = [sys.executable, "-m", "ringyard", "backup", str(site.folder / "backup"), "--url", site.cluster.urls[0]]
    if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode:
        raise LoadFailed("the backup failed")


def _restarts(site: Site) -> dict[str, float]:
    """Both end when every replica is ready. A takeover after `kill -9` takes the session timeout longer."""
    cluster, names = site.cluster, site.cluster.live
    cluster.terminate(*names)
    cold_start = _seconds(lambda: cluster.start(*names), cluster.settle)
    epoch = site.client.get_cluster().epoch
    takeover = _seconds(lambda: cluster.terminate(names[-1]), cluster.settle)
    if site.client.get_cluster().epoch != epoch + 1:
        raise LoadFailed("a replica lost its place in the ring during a takeover")
    return {"cold_start_seconds": cold_start, "takeover_seconds": takeover, "survivor_mb": _largest_replica_mb(site)}


def _largest_replica_mb(site: Site) -> float:
    return max(psutil.Process(site.cluster.replicas[name].pid).memory_info().rss for name in site.cluster.live) / 1e6


def _seconds(*steps: Callable[[], object]) -> float:
    began = time.perf_counter()
    for step in steps:
        step()
    return time.perf_counter() - began
