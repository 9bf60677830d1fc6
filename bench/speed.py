"""Rates, latency and failover on a roomy cluster. A run counts only if the ledger recounts."""

import statistics
import time

from bench.load import encode_call
from bench.site import (
    REQUEST_RESOURCES,
    SMALL_RESOURCES,
    Site,
    check_instances,
    placing_calls,
    recount,
    release_call,
    running_site,
)

_GANG = 1_000
_LANE_TURNS, _WARM_UP_TURNS = 16, 4
_LANE_HEADERS = {"quick": b"X-Any-Connection", "aiohttp": b"Proxy-Connection"}
"""The quick lane leaves a call with the second header to aiohttp. The first keeps the calls of one size."""


def measure_speed(hosts: int, requests: int) -> dict[str, float]:
    with running_site(hosts) as site:
        warm, timed, singles, batched = map(site.new_ids, (requests // 2, requests, 300, 2 * requests))
        site.place(warm)
        loaded = site.place(timed)
        single = site.place(singles, clients=1).outcome
        batches = site.place_in_batches([{"id": id, "resources": REQUEST_RESOURCES} for id in batched])
        releases = site.send([release_call(id) for id in warm], expect=204).outcome
        recount(site.client, [*timed, *singles, *batched])
        return {
            "per_second": loaded.outcome.per_second,
            "loaded_p99_ms": loaded.outcome.percentile_ms(99),
            "cpu_us": loaded.server_microseconds(requests),
            "single_p50_ms": single.percentile_ms(50),
            "single_p99_ms": single.percentile_ms(99),
            "batch_per_second": len(batched) / batches.outcome.seconds,
            "releases_per_second": releases.per_second,
            "failover_seconds": _failover(site),
        }


def measure_lanes(hosts: int, requests: int) -> dict[str, float]:
    """What the quick lane saves: one cluster gets the same calls through it and through aiohttp, in turns."""
    size, costs = max(requests // _LANE_TURNS, 1), {lane: list[float]() for lane in _LANE_HEADERS}
    with running_site(hosts) as site:
        for _ in range(_WARM_UP_TURNS + _LANE_TURNS):
            for lane, header in _LANE_HEADERS.items():
                line = b"\r\n%b: keep-alive\r\n" % header
                calls = [call.replace(b"\r\n", line, 1) for call in placing_calls(site.new_ids(size))]
                costs[lane].append(site.send(calls, expect=201).server_microseconds(size))
        check_instances(site.client, 0, size * sum(map(len, costs.values())))
    quick, aiohttp = (statistics.mean(each[_WARM_UP_TURNS:]) for each in costs.values())
    return {"quick_cpu_us": quick, "aiohttp_cpu_us": aiohttp, "aiohttp_over_quick": aiohttp / quick}


def measure_gangs(hosts: int, gangs: int) -> dict[str, float]:
    """The shape of Nomad's million-container run: requests of 1,000 small instances."""
    with running_site(hosts) as site:
        outcome = place_gangs(site, gangs)
        check_instances(site.client, gangs * _GANG)
        return {"instances_per_second": gangs * _GANG / outcome}


def place_gangs(site: Site, gangs: int) -> float:
    """Returns the seconds taken."""
    bodies = ({"id": id, "count": _GANG, "resources": SMALL_RESOURCES} for id in site.new_ids(gangs))
    return site.send([encode_call("POST", "/v1/requests", body) for body in bodies], 8, expect=201).outcome.seconds


def _failover(site: Site) -> float:
    """From `kill -9` of the coordinator to a placement on a host that it owned."""
    victim = str(site.client.get_cluster().coordinator)
    host = next(each.name for each in site.client.list_hosts() if each.owner == victim and not any(each.used.values()))
    body = {"id": "after-kill", "resources": REQUEST_RESOURCES, "where": {"host": host}}
    began = time.perf_counter()
    site.cluster.kill(victim)
    site.send([encode_call("POST", "/v1/requests", body)], 1, expect=201)
    return time.perf_counter() - began
