"""The queue's rates beside the plain one: joining it under a quota, starting from it, and preempting.

It also measures how long urgent waiters that no eviction can help hold up the leader's event loop. A run counts only if
the stored requests are in the states that the work should have left them in.
"""

import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from typing import Any

from bench.load import LoadFailed, Outcome, encode_call
from bench.site import (
    REQUEST_RESOURCES,
    Measured,
    Site,
    check_instances,
    cpu_seconds,
    progress,
    release_call,
    running_site,
)
from ringyard.local.process import LOOPBACK

Figures = dict[str, float]

_TENANTS = 10
_PER_HOST, _VICTIMS_EACH = 4, 3
_BLOCKED, _RELEASES = 200, 20
_POLL_SECONDS, _PROBE_SECONDS, _LIMIT_SECONDS = 0.1, 0.005, 600


def measure_queue_kinds(hosts: int, waiters: int) -> dict[str, Figures]:
    """Preemption has a fifth of the hosts, in a cluster of its own."""
    with running_site(hosts) as site:
        site.place(site.new_ids(waiters // 4))
        figures = {"plain": _figures(site, "plain", site.place(site.new_ids(waiters // 2)), waiters // 2)}
        figures["joining"] = _joining(site, waiters)
        figures["starts"] = _starts(site, waiters)
        check_instances(site.client, 0, waiters // 4 + waiters // 2 + waiters)
    with running_site(0) as site:
        _fill(site, hosts // 5)
        figures["preemption"] = _preemption(site, hosts // 5)
    with running_site(0) as site:
        _fill(site, hosts // 5)
        figures["blocked"] = _blocked(site, hosts // 5)
    return figures


def _joining(site: Site, count: int) -> Figures:
    for number in range(_TENANTS):
        site.client.put_tenant(f"t{number}", quota={"cpu": 1})
    waiter = {"resources": REQUEST_RESOURCES, "wait": "1h"}
    calls = _calls(waiter | {"id": f"w{number}", "tenant": f"t{number % _TENANTS}"} for number in range(count))
    figures = _figures(site, "joining", site.send(calls, expect=202), count)
    _require_states(site, "w", pending=count)
    return figures


def _starts(site: Site, count: int) -> Figures:
    """From raising the quotas until the last waiter has started."""
    with cpu_seconds(site.cluster) as spent:
        began = time.perf_counter()
        for number in range(_TENANTS):
            site.client.put_tenant(f"t{number}", quota={"cpu": count * REQUEST_RESOURCES["cpu"]})
        while any(_placed(site, f"t{n}") < len(range(n, count, _TENANTS)) for n in reversed(range(_TENANTS))):
            if time.perf_counter() > began + _LIMIT_SECONDS:
                raise LoadFailed(f"the waiters did not start within {_LIMIT_SECONDS} s")
            time.sleep(_POLL_SECONDS)
        outcome = Outcome(time.perf_counter() - began)
    _require_states(site, "w", placed=count)
    return _figures(site, "starts", Measured(outcome, spent), count)


def _placed(site: Site, tenant: str) -> float:
    return float(site.client.get_tenant(tenant).used.get("cpu", 0)) / REQUEST_RESOURCES["cpu"]


def _fill(site: Site, hosts: int) -> None:
    site.client.put_hosts({"name": f"n{number}", "resources": {"cpu": 4}} for number in range(hosts))
    spot = {"resources": {"cpu": 0.9}, "preemptible": True}
    site.place_in_batches([spot | {"id": f"spot{number}"} for number in range(_PER_HOST * hosts)])
    _require_states(site, "spot", placed=_PER_HOST * hosts)


def _preemption(site: Site, hosts: int) -> Figures:
    """Each host can take one urgent request. A tenth of them warm up."""
    calls = _calls({"id": f"urgent{number}", "resources": {"cpu": 3}, "priority": 1} for number in range(hosts))
    site.send(calls[: hosts // 10], expect=201)
    figures = _figures(site, "preemption", site.send(calls[hosts // 10 :], expect=201), hosts - hosts // 10)
    _require_states(site, "urgent", placed=hosts)
    _require_states(site, "spot", placed=(_PER_HOST - _VICTIMS_EACH) * hosts, preempted=_VICTIMS_EACH * hosts)
    return figures


def _blocked(site: Site, hosts: int) -> Figures:
    """Every host keeps a little that cannot be evicted, so that none can be had whole."""
    site.client.submit(resources={"cpu": 0.2}, count=hosts, constraints=[{"type": "apart", "by": "host"}])
    waiters = _calls(_unhelped(number, hosts) | {"priority": 1, "wait": "1h"} for number in range(_BLOCKED))
    with _probing(site) as spans:
        site.send(waiters, expect=202)
        releases = site.send([release_call(f"spot{number}") for number in range(_RELEASES)], clients=1, expect=204)
    _require_states(site, "w", pending=_BLOCKED)
    _require_states(site, "spot", placed=_PER_HOST * hosts - _RELEASES)
    figures = {"lag_ms": 1000 * max(spans), "release_ms": releases.outcome.percentile_ms(50)}
    progress(f"blocked: lag of at most {figures['lag_ms']:,.0f} ms, a release takes {figures['release_ms']:,.0f} ms")
    return figures


def _unhelped(number: int, hosts: int) -> dict[str, Any]:
    """Each is of its own kind. Half are too large for what eviction leaves, and half have one instance too many."""
    millis, count = (3_801 + number, 1) if number % 2 else (2_000 + number, hosts + 1)
    return {"id": f"w{number}", "resources": {"cpu": f"{millis}m"}, "count": count}


@contextmanager
def _probing(site: Site) -> Iterator[list[float]]:
    """How long the leader takes to answer each of a stream of trivial calls, which is at least its loop's lag."""
    leader = site.cluster.replicas[str(site.client.get_cluster().coordinator)]
    spans: list[float] = []
    done = threading.Event()

    def probe() -> None:
        with closing(HTTPConnection(LOOPBACK, leader.port, timeout=_LIMIT_SECONDS)) as connection:
            while not done.wait(_PROBE_SECONDS):
                began = time.perf_counter()
                connection.request("GET", "/healthz")
                connection.getresponse().read()
                spans.append(time.perf_counter() - began)

    with ThreadPoolExecutor(1) as pool:
        probing = pool.submit(probe)
        try:
            yield spans
        finally:
            done.set()
        probing.result()


def _calls(bodies: Iterable[dict[str, Any]]) -> list[bytes]:
    return [encode_call("POST", "/v1/requests", body) for body in bodies]


def _figures(site: Site, name: str, measured: Measured, count: int) -> Figures:
    figures = measured.figures(count, str(site.client.get_cluster().coordinator))
    progress(f"{name}: " + ", ".join(f"{figure} {value:,.0f}" for figure, value in figures.items()))
    return figures


def _require_states(site: Site, prefix: str, **expected: int) -> None:
    states = Counter(each.state for each in site.client.list_requests() if each.id.startswith(prefix))
    if states != expected:
        raise LoadFailed(f"the requests '{prefix}...' are {dict(states)}, not {expected}")
