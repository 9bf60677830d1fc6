"""The dashboard benchmark: the rate that a cluster keeps while simulated viewers watch it.

Two like clusters get rounds of placements, in the order closed, open, open, closed, so that drift cancels. Nobody ever
looks at the first. On the second, the chosen pages are all open at once, and their first calls count too. By default
they are the six that cost most. Nothing waits on either cluster, so only the pages make a coordinator read requests.

Viewers make the pages' calls at the pages' pace, without a browser to compete for the cores.
tests/integration/dashboard checks them against what Chromium sends.
"""

import argparse
import json
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.request import ProxyHandler, build_opener

from bench.load import LoadFailed
from bench.site import Site, check_instances, placing_calls, progress, running_site, standard_hosts
from ring.errors import Fault
from ringyard import RingyardError

_PAUSE_PER_CALL = 20
_OPENER = build_opener(ProxyHandler({}))


class Page(NamedTuple):
    address: str
    calls: tuple[str, ...]
    interval_seconds: float
    longest_interval_seconds: float = 30


def pages(host: str, request: str) -> dict[str, Page]:
    of_host = (
        f"dashboard/hosts/{host}",
        f"dashboard/hosts/{host}/expected",
        f"v1/hosts/{host}/instances?limit=200",
        f"v1/state?hosts={host}",
    )
    return {
        "overview": Page("", ("dashboard/status", "dashboard/history?span=5m"), 2, 4),
        "hosts": Page("hosts?by=rack", ("dashboard/map?by=rack",), 2, 10),
        "requests": Page("requests", ("dashboard/requests?limit=100",), 3),
        "queue": Page("queue", ("v1/queue?limit=100",), 2),
        "quotas": Page("quotas", ("v1/tenants?limit=120",), 3),
        "request": Page(f"requests/{request}", (f"v1/requests/{request}",), 2),
        "pools": Page("pools", ("v1/pools?limit=120",), 3),
        "tenants": Page("tenants", ("v1/tenants?limit=500",), 5),
        "calendar": Page("calendar", ("v1/reservations?limit=500",), 10),
        "policies": Page("policies", ("v1/policies?limit=1000", "v1/state", "dashboard/status"), 2),
        "host": Page(f"hosts/{host}", of_host, 3),
    }


@dataclass
class Tab:
    url: str
    page: Page
    loads: int = 0
    received_bytes: int = 0
    known: str = ""

    def watch(self, closed: threading.Event) -> None:
        while not closed.is_set():
            began = time.perf_counter()
            asked = max(map(self._call, self.page.calls))
            self.loads += 1
            backoff = min((time.perf_counter() - began) * _PAUSE_PER_CALL, self.page.longest_interval_seconds)
            closed.wait(max(asked, backoff))

    def _call(self, target: str) -> float:
        """Returns the least pause."""
        with _OPENER.open(f"{self.url}/{target}{self.known}", timeout=60) as response:
            body = response.read()
        self.received_bytes += len(body)
        if not target.startswith("dashboard/map"):
            return self.page.interval_seconds
        answer = json.loads(body)
        self.known = "&known=" + ",".join(shard["stamp"] for shard in answer["shards"])
        return float(answer["interval_seconds"])


@contextmanager
def watching(tabs: Sequence[Tab]) -> Iterator[None]:
    closed = threading.Event()
    with ThreadPoolExecutor(len(tabs)) as pool:
        running = [pool.submit(tab.watch, closed) for tab in tabs]
        try:
            yield
        finally:
            closed.set()
    for each in running:
        each.result()


_HOSTS_IN_RACK = 40
_COSTLIEST = ("overview", "hosts", "host", "requests", "quotas", "policies")
_LEAST_SHARE = 0.9


def measure(hosts: int, requests: int, rounds: int, names: Sequence[str]) -> dict[str, Any]:
    with running_site(0) as closed, running_site(0) as shown:
        for site in (closed, shown):
            site.client.put_hosts(
                host | {"labels": {"rack": f"rack-{number // _HOSTS_IN_RACK}"}}
                for number, host in enumerate(standard_hosts(hosts))
            )
            site.client.put_tenant("lab", quota={"cpu": 100})  # Or the pages of tenants would have no use to ask for.
            site.place(site.new_ids(requests))
        tabs = {name: Tab(shown.cluster.urls[0], pages("n0", "job-0")[name]) for name in names}
        figures = _compare(closed, shown, list(tabs.values()), requests, rounds)
        for site in (closed, shown):
            check_instances(site.client, 0, requests * (1 + 2 * rounds))
    return figures | {"kib_per_load": {name: tab.received_bytes / tab.loads / 1024 for name, tab in tabs.items()}}


def _compare(closed: Site, shown: Site, tabs: list[Tab], requests: int, rounds: int) -> dict[str, Any]:
    results: dict[str, list[tuple[float, float]]] = {"closed": [], "open": []}
    for kind in ["closed", "open", "open", "closed"] * rounds:
        site, watched = (shown, tabs) if kind == "open" else (closed, [])
        results[kind].append(_round(site, kind, watched, requests))
    figures: dict[str, float] = {}
    for kind, measured in results.items():
        rates, costs = zip(*measured, strict=True)
        figures |= {f"{kind}_per_second": statistics.harmonic_mean(rates), f"{kind}_server_us": statistics.mean(costs)}
    return figures | {"share": figures["open_per_second"] / figures["closed_per_second"]}


def _round(site: Site, kind: str, tabs: list[Tab], requests: int) -> tuple[float, float]:
    calls = placing_calls(site.new_ids(requests))
    with watching(tabs) if tabs else nullcontext():
        measured = site.send(calls, expect=201)
    progress(f"{kind}: {measured.outcome.per_second:,.0f}/s for {measured.outcome.seconds:.1f} s")
    return measured.outcome.per_second, measured.server_microseconds(requests)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--requests", type=int, default=10_000, help="placements in a round")
    parser.add_argument("--rounds", type=int, default=4, help="pairs of rounds of each kind")
    parser.add_argument("--pages", dest="names", nargs="+", choices=list(pages("", "")), default=_COSTLIEST)
    method = vars(parser.parse_args())
    if min(method["hosts"], method["requests"], method["rounds"]) <= 0:
        parser.error("every value must be above 0")
    try:
        figures = measure(**method)
    except (LoadFailed, Fault, RingyardError, OSError) as error:
        print(f"the run cannot be counted: {error}", file=sys.stderr)
        return 1
    print(json.dumps({"method": method, **figures}, indent=2))
    return 1 if figures["share"] < _LEAST_SHARE else 0


if __name__ == "__main__":
    sys.exit(main())
