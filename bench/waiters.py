"""What blocked waiters cost unrelated requests, and how soon a release starts one. Nothing else should be running.

Two clusters get the same requests in turns, and one has the waiters, which all need a full lab. It is measured twice:
with the reservation in that lab, and with it on a half-empty host that the unrelated requests would like best.
"""

import argparse
import statistics
import sys
import time
from contextlib import closing

from bench.load import LoadFailed
from bench.site import HOST_RESOURCES, REQUEST_RESOURCES, Site, release_call, running_site
from bench.targets import Target
from ringyard import Request

_LAB_HOSTS = 50
_LAB = {"kind": "lab"}
_LAB_HOST: dict[str, int | str] = {"board": 1, "cpu": 8, "memory": "16Gi"}
_WAKES = 100


def _waiter(number: int, kinds: int) -> dict[str, object]:
    """Each needs a lab host's one board."""
    kind = number % kinds
    resources = {"board": 1, "cpu": 1 + kind % 8, "memory": f"{1024 + kind % 15_000}Mi"}
    return {"id": f"waiter-{number}", "tenant": f"t{kind % 10}", "resources": resources, "where": _LAB, "wait": "1h"}


def _fill_lab(site: Site, waiters: int, kinds: int) -> list[Request]:
    client = site.client
    client.put_hosts([{"name": f"lab{number}", "resources": _LAB_HOST, "labels": _LAB} for number in range(_LAB_HOSTS)])
    holders = [client.submit(resources=_LAB_HOST) for _ in range(_LAB_HOSTS)]
    seconds = site.place_in_batches([_waiter(number, kinds) for number in range(waiters)]).outcome.seconds
    if (total := sum(1 for _ in client.list_requests(state="pending"))) != waiters:
        raise LoadFailed(f"{total} requests wait, not {waiters}")
    print(f"queued {total:,} waiters of {kinds:,} kinds at {total / seconds:,.0f} a second")
    return holders


def _reserve_a_common_host(site: Site) -> None:
    site.client.submit(resources=REQUEST_RESOURCES, where={"host": "n0"})
    whole = site.client.submit(resources=HOST_RESOURCES, where={"host": "n0"}, priority=1, wait="1h")
    if site.client.get_request(whole.id).raw.get("reserved") != ["n0"]:
        raise LoadFailed("the first waiter did not reserve its host")


def _rates(site: Site, requests: int) -> tuple[float, float, float]:
    """Placements and releases a second, and the servers' processor time for one placement."""
    ids = site.new_ids(requests)
    placed, released = site.place(ids), site.send(list(map(release_call, ids)), expect=204)
    return placed.outcome.per_second, released.outcome.per_second, placed.server_microseconds(requests)


def _wake_ms(site: Site, holders: list[Request]) -> float:
    """The median from sending a release until the event stream has told a client that a waiter is placed."""
    client, spans = site.client, []
    with closing(event for event in client.events(kind="request")) as events:
        next(events)
        for _ in range(_WAKES):
            began = time.perf_counter()
            client.release(holders.pop(0))
            placed = next(event for event in events if event.action == "placed")
            spans.append(1000 * (time.perf_counter() - began))
            holders.append(client.get_request(str(placed.name), tenant=placed.tenant))
    return statistics.median(spans)


def _measure(plain: Site, queued: Site, holders: list[Request], options: argparse.Namespace) -> list[Target]:
    # In turns, so that a change in the machine's speed touches both. The first round warms up.
    rounds = [(_rates(plain, options.requests), _rates(queued, options.requests)) for _ in range(options.rounds + 1)]
    placing, releasing, cost = (statistics.median(ours[at] / base[at] for base, ours in rounds[1:]) for at in range(3))
    ids = plain.new_ids(300)
    latency = plain.place(ids, clients=1).outcome.percentile_ms(50)
    plain.send(list(map(release_call, ids)), expect=204)
    wake = _wake_ms(queued, holders)
    print(f"plain: {rounds[-1][0][0]:,.0f} a second, {latency:.2f} ms; a release to the next start: {wake:.1f} ms")
    print(f"a placement takes {cost:.0%} of its processor time, and releases keep {releasing:.0%} of their rate")
    targets = [
        Target("placements beside the waiters, over the plain rate", placing, 0.8, at_least=True),
        Target("release to start, over a plain placement's latency", wake / latency, 10, at_least=False),
    ]
    print(*targets, sep="\n", flush=True)
    return targets


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.waiters", description=__doc__)
    parser.add_argument("--hosts", type=int, default=5_000, metavar="N", help="default 5,000")
    parser.add_argument("--waiters", type=int, default=10_000, metavar="N", help="default 10,000")
    parser.add_argument("--kinds", type=int, default=1_000, metavar="N", help="of waiter; default 1,000")
    parser.add_argument("--requests", type=int, default=3_000, metavar="N", help="in each round; default 3,000")
    parser.add_argument("--rounds", type=int, default=9, metavar="N", help="default 9")
    options = parser.parse_args()
    if options.waiters < 2 * _WAKES or min(options.hosts, options.kinds, options.requests, options.rounds) < 1:
        parser.error(f"--waiters must be at least {2 * _WAKES}, and the others at least 1")
    with running_site(options.hosts) as plain, running_site(options.hosts) as queued:
        holders = _fill_lab(queued, options.waiters, options.kinds)
        print("\nWith the reservation in the lab")
        targets = _measure(plain, queued, holders, options)
        _reserve_a_common_host(queued)
        print("\nWith the reservation on a common host")
        targets += _measure(plain, queued, holders, options)
    sys.exit(0 if all(target.met for target in targets) else 1)


if __name__ == "__main__":
    main()
