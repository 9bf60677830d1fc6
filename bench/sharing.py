"""How much of a shared cluster stays in use under the workload of Kueue's baseline performance test.

Five parents have six tenants each, all guaranteed 20 cpu with a quota of 120. Each request ends by its lease, so the
queue knows no run times. Only the time that a request asked for counts as use, and not what it ran before an eviction.
"""

import argparse
import asyncio
import sys
import time
from collections import Counter
from datetime import datetime
from typing import NamedTuple

from bench.load import LoadFailed
from bench.site import Site, cpu_seconds, progress, running_site
from ringyard import AsyncClient, RingyardError


class Kind(NamedTuple):
    name: str
    requests: int
    cpu: int
    run_seconds: float
    every_seconds: float
    priority: int


_KINDS = Kind("small", 350, 1, 0.2, 0.1, 50), Kind("medium", 100, 5, 0.5, 0.5, 100), Kind("large", 50, 20, 1, 1.2, 200)
_PARENTS, _CHILDREN, _GUARANTEE, _QUOTA = 5, 6, 20, 120
_TENANTS = {f"team{p}-{c}": f"division{p}" for p in range(_PARENTS) for c in range(_CHILDREN)}
_CAPACITY = len(_TENANTS) * _GUARANTEE
_TARGET_PERCENT = 70
_POLL_SECONDS, _LIMIT_SECONDS = 2.0, 450


def measure_sharing(replicas: int) -> dict[str, float]:
    with running_site(0, replicas) as site:
        client = site.client
        client.put_hosts({"name": f"n{each}", "resources": {"cpu": _CAPACITY // _PARENTS}} for each in range(_PARENTS))
        for name, parent in _TENANTS.items():
            client.put_tenant(name, parent=parent, guarantee={"cpu": _GUARANTEE}, quota={"cpu": _QUOTA})
        with cpu_seconds(site.cluster) as spent:
            began = time.monotonic()
            asyncio.run(_send(site))
            sent_after = time.monotonic() - began
            while any(each.used["cpu"] for each in client.list_tenants()) or next(iter(client.list_queue()), None):
                if time.monotonic() > began + _LIMIT_SECONDS:
                    raise LoadFailed(f"the requests did not end within {_LIMIT_SECONDS} s")
                time.sleep(_POLL_SECONDS)
        requests = [each.raw for each in client.list_requests()]
    if (states := Counter(each["state"] for each in requests)) != {
        "expired": len(_TENANTS) * sum(kind.requests for kind in _KINDS)
    }:
        raise LoadFailed(f"not every request ran to its end: {dict(states)}")
    first = min(datetime.fromisoformat(each["submitted_at"]) for each in requests)
    seconds = (max(datetime.fromisoformat(each["ended_at"]) for each in requests) - first).total_seconds()
    work = len(_TENANTS) * sum(kind.requests * kind.cpu * kind.run_seconds for kind in _KINDS)
    return {
        "in_use_percent": 100 * work / (_CAPACITY * seconds),
        "seconds": seconds,
        "sent_after_seconds": sent_after,
        "busiest_process_seconds": max(spent.values()),
    }


async def _send(site: Site) -> None:
    async with AsyncClient(site.cluster.urls) as client:
        began = time.monotonic()

        async def stream(tenant: str, kind: Kind) -> None:
            terms = {"priority": kind.priority, "preemptible": True, "wait": "forever", "ttl": kind.run_seconds}
            for number in range(kind.requests):
                await asyncio.sleep(began + number * kind.every_seconds - time.monotonic())
                await client.submit(
                    {"id": f"{kind.name}{number}", "tenant": tenant, "resources": {"cpu": kind.cpu}, **terms}
                )

        await asyncio.gather(*(stream(tenant, kind) for tenant in _TENANTS for kind in _KINDS))
        progress("all requests are sent")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sharing", description=__doc__)
    parser.add_argument("--replicas", type=int, default=3, metavar="N", help="default 3")
    try:
        figures = measure_sharing(parser.parse_args().replicas)
    except (LoadFailed, OSError, RingyardError) as error:
        sys.exit(f"The run does not count: {error}")
    print(", ".join(f"{name} {value:,.1f}" for name, value in figures.items()))
    sys.exit(0 if figures["in_use_percent"] >= _TARGET_PERCENT else f"The target is {_TARGET_PERCENT}% in use.")


if __name__ == "__main__":
    main()
