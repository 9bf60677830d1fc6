"""The same churn of mixed shapes, on an empty cluster and on one with 95% of its cpu in use.

Calls alternate: one places a request of a random shape, the next releases a random earlier one.
"""

from random import Random
from typing import Any

from bench.load import LoadFailed, encode_call
from bench.site import HOST_RESOURCES, Site, release_call, running_site

_SHAPES = [(cpu, cpu * ratio) for cpu in (1, 2, 4, 8, 16) for ratio in (1, 2, 4)]
_OCCUPANCY = 0.95
_LEAST_STANDING = 500  # So that a release never overtakes its own placement.


def measure_near_full(hosts: int, requests: int) -> dict[str, float]:
    empty, full = _churn(hosts, requests, 0), _churn(hosts, requests, _OCCUPANCY)
    return {"empty_per_second": empty["per_second"], **full}


def _churn(hosts: int, requests: int, occupancy: float) -> dict[str, float]:
    random = Random(1)
    with running_site(hosts) as site:

        def new_request() -> dict[str, Any]:
            cpu, gibibytes = random.choice(_SHAPES)
            return {"id": site.new_ids(1)[0], "resources": {"cpu": cpu, "memory": gibibytes * 2**30}}

        standing, cores = list[dict[str, Any]](), occupancy * hosts * HOST_RESOURCES["cpu"]
        while cores > 0 or len(standing) < _LEAST_STANDING:
            standing.append(new_request())
            cores -= standing[-1]["resources"]["cpu"]
        site.place_in_batches(standing)
        random.shuffle(standing)

        def calls(count: int) -> list[bytes]:
            standing.extend(new := [new_request() for _ in range(count)])
            old, standing[:] = standing[:count], standing[count:]
            pairs = (
                (encode_call("POST", "/v1/requests", body), release_call(gone["id"]))
                for body, gone in zip(new, old, strict=True)
            )
            return [call for pair in pairs for call in pair]

        site.send(calls(requests // 2), expect=None)
        timed_calls = calls(requests)
        outcome = site.send(timed_calls, expect=None).outcome
        if unexpected := outcome.statuses.keys() - {201, 204, 409}:
            raise LoadFailed(f"some replies were {sorted(unexpected)}")
        return {
            "per_second": outcome.statuses[201] / outcome.seconds,
            "refused_percent": 100 * outcome.statuses[409] / requests,
            **_afterwards(site, {body["id"] for body in standing[-requests:]}),
        }


def _afterwards(site: Site, timed: set[str]) -> dict[str, float]:
    routes = [request.route for request in site.client.list_requests() if request.id in timed]
    hosts = list(site.client.list_hosts())
    return {
        "kicks_per_request": sum(len(route.shards) - 1 for route in routes) / len(routes),
        "occupancy_percent": float(
            100 * sum(host.used["cpu"] for host in hosts) / sum(host.capacity["cpu"] for host in hosts)
        ),
    }
