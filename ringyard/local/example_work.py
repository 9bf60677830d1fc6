"""The work that `ringyard up --demo` leaves on the example hosts, so that every page of the dashboard shows something.

It has tenants of its own and a low priority, and can be preempted. So it never keeps a user's request from fitting.
"""

from collections.abc import Iterable
from typing import Any

from ringyard import AsyncClient, Host, Refused, Request
from ringyard.local.example_hosts import EXAMPLE_LABELS

TENANTS = SHOP, LAB, BATCH, REPORTS = ("example-shop", "example-lab", "example-batch", "example-reports")
POOL, GATE = "example-addresses", "example-database"

_READINGS_TTL = "7d"
_WAIT = "12h"


async def leave_example_work(client: AsyncClient) -> list[Request]:
    """Returns the requests that were accepted. Others' work may have left no room for some."""
    await client.put_pool(POOL, {"resources": {"example_ip": 64}, "where": EXAMPLE_LABELS})
    await client.put_tenant(SHOP, quota={"cpu": 400, "memory": "1Ti"})
    await client.put_tenant(BATCH, quota={"cpu": 160})
    await client.report({"example_db_queries": 140}, ttl=_READINGS_TTL)
    await client.put_policy(GATE, {"when": f"request.tenant == '{REPORTS}'", "gate": "site.example_db_queries < 100"})
    accepted = []
    for request in _requests():
        try:
            accepted.append(await client.submit(request | {"priority": -1, "preemptible": True}))
        except Refused:
            continue
    return accepted


async def report_example_readings(client: AsyncClient, hosts: Iterable[Host]) -> None:
    """Made up, since the hosts are."""
    for host in hosts:
        shares = {name: float(host.used[name] / capacity) for name, capacity in host.capacity.items() if capacity}
        values = {"load": round(0.02 + 0.8 * shares.get("cpu", 0), 2), "memory_used": round(shares.get("memory", 0), 2)}
        await client.report(values, host=host.name, ttl=_READINGS_TTL)


def _requests() -> list[dict[str, Any]]:
    plain = {**EXAMPLE_LABELS, "rack": ["a1", "a2", "b1", "b2"]}

    def some(count: int, cpu: int, memory: str, **more: Any) -> dict[str, Any]:
        resources = {"cpu": cpu, "memory": memory, **more}
        return {"count": count, "resources": resources, "where": EXAMPLE_LABELS if more else plain}

    store = {
        "members": [
            {"name": "db", **some(3, 8, "48Gi")},
            {"name": "web", **some(24, 2, "4Gi"), "shared": {"example_ip": 1}},
        ],
        "constraints": [
            {"type": "apart", "by": "rack", "members": ["db"]},
            {"type": "spread", "by": "rack", "members": ["web"]},
        ],
    }
    in_one_rack = {"constraints": [{"type": "together", "by": "rack"}]}
    return [
        {"id": "store", "tenant": SHOP, **store},
        {"id": "search", "tenant": SHOP, **some(14, 5, "16Gi"), "strategy": "spread"},
        {"id": "cache", "tenant": SHOP, **some(9, 1, "12Gi"), "strategy": "spread"},
        {"id": "training", "tenant": LAB, **some(6, 12, "48Gi", gpu=4), **in_one_rack},
        {"id": "notebooks", "tenant": LAB, **some(10, 2, "4Gi", gpu=0.5)},
        {"id": "render", "tenant": BATCH, **some(40, 3, "6Gi")},
        # These wait: for room, for the quota, and for the gate.
        {"id": "fine-tuning", "tenant": LAB, **some(12, 8, "32Gi", gpu=4), "wait": _WAIT},
        {"id": "transcode", "tenant": BATCH, **some(16, 4, "4Gi"), "wait": _WAIT},
        {"id": "monthly", "tenant": REPORTS, **some(2, 2, "4Gi"), "wait": _WAIT},
    ]
