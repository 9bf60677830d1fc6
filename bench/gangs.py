"""What two levels of topology cost a gang, beside plain requests in the same run. Exits with 1 if a target is missed.

Hosts have 64 cpu and 256Gi, 20 to a rack and 25 racks to a block. Half of them, chosen at random, are in use. Gangs of
512 whole hosts go one at a time over HTTP to three replicas on ZooKeeper, in turn with a plain 512, and are released
before the next. Gangs of 8 small instances then come from many clients, as do plain requests for one.
"""

import argparse
import statistics
import sys
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate, groupby
from random import Random
from typing import Any

from bench.load import LoadFailed, encode_call, send_all
from bench.site import HOST_RESOURCES, REQUEST_RESOURCES, Site, running_site

_HOSTS_IN_RACK, _RACKS_IN_BLOCK = 20, 25
_LARGE, _SMALL, _WARM_UP = 512, 8, 3
_NAMES_IN_REQUEST = 1_000
_MOST_TIME, _LEAST_RATE = 10.0, 0.2
_NEAR = {"constraints": [{"type": "together", "by": ["block", "rack"], "soft": True}]}


def _labels(host: str) -> dict[str, str]:
    rack = int(host[1:]) // _HOSTS_IN_RACK
    return {"block": f"b{rack // _RACKS_IN_BLOCK}", "rack": f"r{rack}"}


def _half_fill(site: Site, hosts: int) -> list[str]:
    """Returns the hosts that stay free."""
    names = [f"n{number}" for number in range(hosts)]
    site.client.put_hosts({"name": name, "resources": HOST_RESOURCES, "labels": _labels(name)} for name in names)
    Random(1).shuffle(names)
    busy = names[: hosts // 2]
    for first in range(0, len(busy), _NAMES_IN_REQUEST):
        some = busy[first : first + _NAMES_IN_REQUEST]
        site.client.submit(count=len(some), resources=HOST_RESOURCES, where={"host": some})
    return names[hosts // 2 :]


def _large_gangs(site: Site, free: list[str], rounds: int) -> dict[str, float]:
    """The median seconds of each kind."""
    room = sorted(Counter(_labels(name)["block"] for name in free).values(), reverse=True)
    needed = 1 + sum(total < _LARGE for total in accumulate(room))
    kinds: dict[str, dict[str, Any]] = {"plain": {}, "gang": _NEAR}
    seconds: dict[str, list[float]] = {kind: [] for kind in kinds}
    ports = [replica.port for replica in site.cluster.replicas.values()]
    for number in range(_WARM_UP + rounds):
        for kind, rules in kinds.items():
            body = {"id": f"{kind}-{number}", "count": _LARGE, "resources": HOST_RESOURCES, **rules}
            outcome = send_all([ports[number % len(ports)]], [encode_call("POST", "/v1/requests", body)], 1)
            outcome.require_only(201)
            seconds[kind] += outcome.latencies_seconds
            placed = site.client.get_request(body["id"])
            blocks = [block for block, _ in groupby(_labels(each.host)["block"] for each in placed.instances)]
            if rules and len(blocks) > needed:
                raise LoadFailed(f"a gang's indexes run through {len(blocks)} blocks, where {needed} have room")
            site.client.release(placed)
    return {kind: statistics.median(times[_WARM_UP:]) for kind, times in seconds.items()}


def _rate(site: Site, kind: str, fields: dict[str, Any], count: int) -> dict[str, float]:
    def calls(numbers: Iterable[int]) -> list[bytes]:
        bodies = ({"id": f"{kind}-{number}", "resources": REQUEST_RESOURCES} | fields for number in numbers)
        return [encode_call("POST", "/v1/requests", body) for body in bodies]

    site.send(calls(range(count, count + count // 4)), expect=201)
    return site.send(calls(range(count)), expect=201).figures(count, str(site.client.get_cluster().coordinator))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gangs", description=__doc__)
    parser.add_argument("--hosts", type=int, default=10_000, metavar="N")
    parser.add_argument("--rounds", type=int, default=20, metavar="N", help="gangs of 512")
    parser.add_argument("--requests", type=int, default=2_000, metavar="N", help="gangs of 8")
    options = parser.parse_args()
    with running_site(0, 3) as site:
        large = _large_gangs(site, _half_fill(site, options.hosts), options.rounds)
        plain = _rate(site, "one", {}, 5 * options.requests)
        small = _rate(site, "eight", {"count": _SMALL, **_NEAR}, options.requests)
        for request in site.client.list_requests():
            if request.id.startswith("eight-") and len({_labels(each.host)["rack"] for each in request.instances}) > 1:
                raise LoadFailed(f"the gang {request.id} is in several racks, though one had room")
    slower, share = large["gang"] / large["plain"], small["per_second"] / plain["per_second"]
    for name, figures in ("plain", plain), (f"gangs of {_SMALL}", small):
        print(f"{name}: " + ", ".join(f"{key} {value:,.0f}" for key, value in figures.items()))
    print(f"{_LARGE} instances: plain {large['plain'] * 1000:.1f} ms, gang {large['gang'] * 1000:.1f} ms")
    print(f"A gang of {_LARGE} takes {slower:.1f} times as long as a plain request (at most {_MOST_TIME:g}).")
    print(f"Gangs of {_SMALL} keep {share:.2f} of the plain rate (at least {_LEAST_RATE:g}).")
    sys.exit(int(slower > _MOST_TIME or share < _LEAST_RATE))


if __name__ == "__main__":
    main()
