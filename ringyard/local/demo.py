"""The demo of `ringyard up`, with its example hosts and work.

The cluster may hold a user's work. So the demo changes no host that exists, takes only free room on the example
hosts, and keeps to tenants of its own. It ends by leaving some example work.

That work has a low priority and is preemptible, so it never keeps a user's request from fitting.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ringyard import AsyncClient, Host, Refused, Request, RingyardError

EXAMPLE_LABELS = {"example": "true"}

_ZONES = ("a", "b")
_RACKS_IN_ZONE = 3
_HOSTS_IN_RACK = 8


def example_hosts() -> list[dict[str, Any]]:
    return [
        _host(zone, rack, slot)
        for zone in _ZONES
        for rack in range(1, _RACKS_IN_ZONE + 1)
        for slot in range(1, _HOSTS_IN_RACK + 1)
    ]


def _host(zone: str, rack: int, slot: int) -> dict[str, Any]:
    gpus = {"gpu": 4, "gpu_memory": "160Gi"} if rack == _RACKS_IN_ZONE else {}
    return {
        "name": f"example-{zone}{rack}-{slot}",
        "resources": {"cpu": 16, "memory": "64Gi", **gpus},
        "labels": {**EXAMPLE_LABELS, "zone": zone, "rack": f"{zone}{rack}"},
    }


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


TENANT = "ringyard-demo"

_CURL_REQUEST = {"count": 2, "resources": {"cpu": 2, "memory": "4Gi"}}
_CALL_SECONDS = 10
# A replica skips a shard until it hears of that shard's room, so a step may need a few tries.
_TAKES = 20
_SECONDS_BETWEEN_TAKES = 0.1


async def run_demo(url: str, say: Callable[[str], None], *, with_token: bool = False) -> None:
    try:
        async with AsyncClient(url, timeout=_CALL_SECONDS) as client:
            await _Demo(client, say).run()
    except RingyardError as error:
        say(f"The demo stopped early: {error}")
    say(f"\nOpen the dashboard at {url}/ or try:")
    token = ' -H "Authorization: Bearer $RINGYARD_TOKEN"' if with_token else ""
    say(f"  curl -s {url}/v1/requests{token} -H 'Content-Type: application/json' -d '{json.dumps(_CURL_REQUEST)}'")


def _free_cpu(host: Host) -> int:
    return int(host.capacity.get("cpu", 0) - host.used.get("cpu", 0)) if host.state == "ready" else 0


def _listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} on {shard}" for shard, count in sorted(counts.items()))


class _Demo:
    """Shows a round-robin, a kick and a cross-shard gang on a running cluster. Every line comes from a reply."""

    def __init__(self, client: AsyncClient, say: Callable[[str], None]) -> None:
        self._client = client
        self._say = say
        self._hosts: dict[str, Host] = {}
        self._room: Counter[str] = Counter()  # Free cores of the example hosts, by shard.

    async def run(self) -> None:
        earlier = [each async for each in self._client.list_requests() if each.tenant in (TENANT, *TENANTS)]
        for request in sorted(earlier, key=lambda each: each.state != "pending"):  # Or waiters would take the room.
            await self._client.release(request)
        await self._load_hosts()
        await self._show_routing()
        await self._leave_work()

    async def _show_routing(self) -> None:
        if len(self._room) < 2:
            self._say("Fewer than two shards have room on the example hosts, so there is no routing to show.")
            return
        for snapshot in (self._round_robin, self._kick, self._gang):
            try:
                await snapshot()
            except Refused as refusal:
                self._say(f"  not shown, because the room was taken meanwhile ({refusal})")

    async def _leave_work(self) -> None:
        requests = await leave_example_work(self._client)
        await report_example_readings(self._client, (await self._examples()).values())
        waiters = [request for request in requests if request.state == "pending"]
        self._say(f"\nExample work stays, and gives way to yours: {len(requests) - len(waiters)} requests are placed.")
        for waiter in waiters:
            self._say(f"  {waiter.id} waits: {waiter.detail}")

    async def _examples(self) -> dict[str, Host]:
        hosts = self._client.list_hosts()
        return {host.name: host async for host in hosts if EXAMPLE_LABELS.items() <= host.labels.items()}

    async def _load_hosts(self) -> None:
        taken_names = {host.name async for host in self._client.list_hosts()}
        await self._client.put_hosts(host for host in example_hosts() if host["name"] not in taken_names)
        self._hosts = await self._examples()
        for host in self._hosts.values():
            if _free_cpu(host) > 0:
                self._room[str(host.owner)] += _free_cpu(host)
        shares = Counter(str(host.owner) for host in self._hosts.values())
        self._say(f"\nThe ring shares out {len(self._hosts)} example hosts: {_listed(shares)}.")

    async def _round_robin(self) -> None:
        self._say("\nRound-robin: requests of 1 cpu, all sent to one replica, go to the shards in turn.")
        for _ in range(_TAKES):
            turns = [await self._try_out() for _ in self._room]
            if len({turn.route.shards[-1] for turn in turns}) == len(turns):
                break
            await asyncio.sleep(_SECONDS_BETWEEN_TAKES)
        for number, turn in enumerate(turns, 1):
            self._say(f"  request {number}: placed by {turn.route.shards[-1]} on {turn.instances[0].host}")

    async def _kick(self) -> None:
        wanted = max(self._hosts.values(), key=_free_cpu).name
        self._say(f"\nKick: only {wanted} will do, and a shard that cannot fit a request passes it on.")
        for _ in range(_TAKES):
            request = await self._try_out(where={"host": wanted})
            if len(request.route.shards) > 1:
                break
            await asyncio.sleep(_SECONDS_BETWEEN_TAKES)
        *passed, placer = request.route.shards
        journey = f"kicked {' -> '.join(request.route.shards)}" if passed else "needed no kick"
        self._say(f"  {journey}, placed by {placer} on {request.instances[0].host}")

    async def _gang(self) -> None:
        largest = max(self._room.values())
        count = largest + (self._room.total() - largest + 1) // 2
        self._say(f"\nCross-shard gang: {count} instances of 1 cpu, when the roomiest shard's examples hold {largest}.")
        request = await self._try_out(count)
        shares = Counter(str(self._hosts[instance.host].owner) for instance in request.instances)
        placer = "the coordinator in one transaction" if request.route.coordinated else request.route.shards[-1]
        self._say(f"  placed by {placer}: {_listed(shares)}")

    async def _try_out(self, count: int = 1, where: Mapping[str, str] = EXAMPLE_LABELS) -> Request:
        request = await self._client.submit(tenant=TENANT, count=count, resources={"cpu": 1}, where=where)
        await self._client.release(request)
        return request
