"""How much of its rate a cluster keeps while the dashboard is open on it.

Two like clusters get rounds of placements, in the order closed, open, open, closed, so that drift cancels. Nobody ever
looks at the first. On the second, the overview, the heat map by rack and the list of requests are all watched at once,
each from its first call on.

The other pages make the coordinator follow every request for the next ten minutes. So they are measured last, all
open together with the first three.
"""

import argparse
import json
import statistics
import sys
from contextlib import nullcontext

from bench import workload
from bench.load import LoadFailed
from bench.site import Site, progress, running_site
from bench.viewer import Tab, pages, watching
from ring.errors import Fault
from ringyard import RingyardError

_HOSTS_IN_RACK = 40
_FIRST_PAGES = ("overview", "hosts", "requests")
_LEAST_SHARE = 0.9


def measure(hosts: int, requests: int, rounds: int) -> dict[str, dict[str, float]]:
    with running_site(0) as closed, running_site(0) as shown:
        for site in (closed, shown):
            site.client.put_hosts(
                host | {"labels": {"rack": f"rack-{number // _HOSTS_IN_RACK}"}}
                for number, host in enumerate(workload.hosts(hosts))
            )
            site.place(site.new_ids(requests))
        tabs = {name: Tab(shown.cluster.urls[0], page) for name, page in pages("n0").items()}
        watched = {"open": [tabs[name] for name in _FIRST_PAGES], "every page": list(tabs.values())}
        figures = {kind: _compare(closed, shown, kind, each, requests, rounds) for kind, each in watched.items()}
        for site in (closed, shown):
            workload.check_instances(site.client, 0, requests * (1 + 2 * rounds * len(watched)))
    return figures | {"kib_per_load": {name: tab.received_bytes / tab.loads / 1024 for name, tab in tabs.items()}}


def _compare(closed: Site, shown: Site, kind: str, tabs: list[Tab], requests: int, rounds: int) -> dict[str, float]:
    results: dict[str, list[tuple[float, float]]] = {"closed": [], kind: []}
    for name in ["closed", kind, kind, "closed"] * rounds:
        site, watched = (shown, tabs) if name == kind else (closed, [])
        results[name].append(_round(site, name, watched, requests))
    figures: dict[str, float] = {}
    for prefix, name in (("closed_", "closed"), ("", kind)):
        rates, costs = zip(*results[name], strict=True)
        figures |= {
            f"{prefix}per_second": statistics.harmonic_mean(rates),
            f"{prefix}server_us": statistics.mean(costs),
        }
    return figures | {"share": figures["per_second"] / figures["closed_per_second"]}


def _round(site: Site, kind: str, tabs: list[Tab], requests: int) -> tuple[float, float]:
    calls = workload.placing_calls(site.new_ids(requests))
    with watching(tabs) if tabs else nullcontext():
        measured = site.send(calls, expect=201)
    progress(f"{kind}: {measured.outcome.per_second:,.0f}/s for {measured.outcome.seconds:.1f} s")
    return measured.outcome.per_second, measured.server_microseconds(requests)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hosts", type=int, default=100_000)
    parser.add_argument("--requests", type=int, default=10_000, help="placements in a round")
    parser.add_argument("--rounds", type=int, default=3, help="pairs of rounds of each kind")
    method = vars(parser.parse_args())
    if min(method.values()) <= 0:
        parser.error("every value must be above 0")
    try:
        figures = measure(**method)
    except (LoadFailed, Fault, RingyardError, OSError) as error:
        print(f"the run cannot be counted: {error}", file=sys.stderr)
        return 1
    missed = [kind for kind in ("open", "every page") if figures[kind]["share"] < _LEAST_SHARE]
    print(json.dumps({"method": method, **figures, f"below {_LEAST_SHARE:.0%}": missed}, indent=2))
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
