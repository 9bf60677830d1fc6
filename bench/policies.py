"""The rate with a filter, a score and a gate in force and every host reporting, over the rate with none of that.

Run `python -m bench.policies`. Plain and ruled turns alternate on one cluster, each after a fifth as many
requests to warm up. The result is the median over pairs of turns, since the machine's own speed drifts.
A run counts only if the ledger recounts, the reports were taken at their pace,
and the ruled requests went where the filter and the score say.
"""

import argparse
import random
import statistics
import sys
from collections import Counter
from collections.abc import Mapping, Sequence

from bench.load import LoadFailed
from bench.reporting import JITTER, report_call, reporting
from bench.site import REQUESTS_IN_HOST, Measured, Site, progress, recount, running_site, standard_hosts
from bench.targets import Target

POLICIES = {
    "database": {"priority": 1, "gate": "site.db_queries < 100"},
    "load": {"priority": 2, "filter": "host.metrics.load < 0.7 && !('drained' in host.labels)"},
    "idle": {"priority": 3, "score": "-host.metrics.load"},
}
_LEAST_RATIO = 0.7
_REPORT_SECONDS = 10.0
_WARMING_PART = 5
_LEAST_SHARE_ON_BEST = 0.95


def measure(hosts: int, requests: int, turns: int, report_seconds: float) -> tuple[list[Measured], list[Measured]]:
    chance = random.Random(1)
    loads = {host["name"]: chance.uniform(JITTER, 1) for host in standard_hosts(hosts)}
    plain, ruled = [], []
    with running_site(hosts) as site:
        ports = [replica.port for replica in site.cluster.replicas.values()]
        site.send([report_call(host, load, chance) for host, load in loads.items()], expect=204)
        site.client.report({"db_queries": 20}, ttl="1h")
        acknowledged: list[str] = []

        def place(count: int) -> Measured:
            acknowledged.extend(ids := site.new_ids(count))
            return site.place(ids)

        place(requests)
        for _ in range(turns):
            place(requests // _WARMING_PART)
            plain.append(place(requests))
            before = _instances(site)
            for name, policy in POLICIES.items():
                site.client.put_policy(name, policy)
            with reporting(ports, loads, report_seconds):
                place(requests // _WARMING_PART)
                ruled.append(place(requests))
            for name in POLICIES:
                site.client.delete_policy(name)
            share = _share_on_best(before, _instances(site) - before, loads)
            rates = f"plain {plain[-1].outcome.per_second:,.0f}/s, ruled {ruled[-1].outcome.per_second:,.0f}/s"
            progress(f"{rates}; {share:.1%} on the hosts that one caller at a time could have got")
            if share < _LEAST_SHARE_ON_BEST:
                raise LoadFailed("too many requests missed the best hosts")
        recount(site.client, acknowledged)
    return plain, ruled


def _instances(site: Site) -> Counter[str]:
    return Counter({host.name: int(host.raw["instances"]) for host in site.client.list_hosts()})


def _share_on_best(before: Counter[str], placed: Counter[str], loads: Mapping[str, float]) -> float:
    """Readings move by `JITTER` as the run goes, so hosts that close to the last of the best count too."""
    if overloaded := [host for host in placed if loads[host] - JITTER >= 0.7]:
        raise LoadFailed(f"the filter rules out {overloaded[0]}, which got instances")
    left = placed.total()
    for host in sorted(loads, key=loads.__getitem__):
        if (left := left - (REQUESTS_IN_HOST - before[host])) <= 0:
            break
    return sum(count for name, count in placed.items() if loads[name] <= loads[host] + 2 * JITTER) / placed.total()


def main(words: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hosts", type=int, default=5_000)
    parser.add_argument("--requests", type=int, default=5_000, help="in each turn")
    parser.add_argument("--turns", type=int, default=9, help="of each kind")
    parser.add_argument("--report-seconds", type=float, default=_REPORT_SECONDS, help="between a host's reports")
    options = parser.parse_args(words)
    try:
        measured = measure(options.hosts, options.requests, options.turns, options.report_seconds)
    except LoadFailed as error:
        print(f"the run cannot be counted: {error}", file=sys.stderr)
        return 1
    for name, turns in zip(("plain", "ruled"), measured, strict=True):
        rate = statistics.median(turn.outcome.per_second for turn in turns)
        cpu = statistics.median(turn.server_microseconds(options.requests) for turn in turns)
        slowest = statistics.median(turn.outcome.percentile_ms(99) for turn in turns)
        print(f"{name}: {rate:,.0f} placements/s, p99 {slowest:.1f} ms, {cpu:.0f} us of server CPU each")
    ratios = [ruled.outcome.per_second / plain.outcome.per_second for plain, ruled in zip(*measured, strict=True)]
    print(target := Target("rate under policies, over the plain rate", statistics.median(ratios), _LEAST_RATIO, True))
    return 0 if target.met else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
