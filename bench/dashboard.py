"""How much of its rate a cluster keeps while the dashboard is open on it.

Rounds of placements alternate, in the order closed, open, open, closed, so that drift cancels. In an open round the
overview, the heat map by rack and the list of requests are all watched at once, each from its first call on.

The other pages make the coordinator follow every request for the next ten minutes. So they are measured last, all
open together with the first three, against the same closed rounds.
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
    with running_site(0) as site:
        site.client.put_hosts(
            host | {"labels": {"rack": f"rack-{number // _HOSTS_IN_RACK}"}}
            for number, host in enumerate(workload.hosts(hosts))
        )
        tabs = {name: Tab(site.cluster.urls[0], page) for name, page in pages("n0").items()}
        watched = {"closed": [], "open": [tabs[name] for name in _FIRST_PAGES], "every page": list(tabs.values())}
        order = ["closed", "open", "open", "closed"] * rounds + ["every page"] * 2 * rounds
        site.place(site.new_ids(requests // 2))
        results = [_round(site, kind, watched[kind], requests) for kind in order]
        workload.check_instances(site.client, 0, requests // 2 + requests * len(order))
    figures = {}
    for kind in watched:
        rates, costs = zip(*(each for name, each in zip(order, results, strict=True) if name == kind), strict=True)
        figures[kind] = {"per_second": statistics.harmonic_mean(rates), "server_us": statistics.mean(costs)}
        figures[kind]["share"] = figures[kind]["per_second"] / figures["closed"]["per_second"]
    return figures | {"kib_per_load": {name: tab.received_bytes / tab.loads / 1024 for name, tab in tabs.items()}}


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
    parser.add_argument("--rounds", type=int, default=2, help="pairs of rounds of each kind")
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
