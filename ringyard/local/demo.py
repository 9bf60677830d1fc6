"""Show a round-robin, a kick and a cross-shard gang on a running cluster. Every line comes from a reply.

The cluster may hold a user's work. So the demo changes no host that exists, takes only free room on the example
hosts, and keeps to tenants of its own. It ends by leaving some example work.
"""

import asyncio
import json
from collections import Counter
from collections.abc import Callable, Mapping

from ringyard import AsyncClient, Host, Refused, Request, RingyardError
from ringyard.local.example_hosts import EXAMPLE_LABELS, example_hosts
from ringyard.local.example_work import TENANTS, leave_example_work, report_example_readings

TENANT = "ringyard-demo"

_CURL_REQUEST = {"count": 2, "resources": {"cpu": 2, "memory": "4Gi"}}
_CALL_SECONDS = 10
# A replica skips a shard until it hears of that shard's room, so a scene may need a few takes.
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
        for scene in (self._round_robin, self._kick, self._gang):
            try:
                await scene()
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
