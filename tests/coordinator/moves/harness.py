"""The in-process rig, with short timers and the calls that these tests make."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import replace

import msgspec

from coordinator.moves.failure_detector import FailoverSettings
from coordinator.moves.service import Goal, MoveRequest
from ringyard.server.request_parser import parse_request
from scheduler.model.instances import grants_by_instance
from scheduler.model.requests import request_key
from tests.coordinator.backup.ledgers import differences, put_pool
from tests.support.rig import running_rig

QUICK = FailoverSettings(
    tick_seconds=0.01, stall_seconds=60, round_seconds=0.02, requests_per_second=100, brake_hosts=1_000
)
GRACE = 0.3
AMPLE_SECONDS = 600.0


def key(id):
    return request_key("default", id)


def spec_of(body):
    return parse_request(msgspec.json.encode(body), lambda: "made-up")


def where(record):
    """Each instance's host, by member and then index."""
    return [grant.host for _, grant in sorted(grants_by_instance(record.grants).items())]


def hops(plan):
    return [(step.id, hop.source, hop.target) for step in plan.steps for hop in step.hops]


async def soon(probe, wanted):
    async with asyncio.timeout(30):
        while await probe() != wanted:
            await asyncio.sleep(0.01)


class MoveHarness:
    def __init__(self, rig):
        self.rig = rig

    @property
    def moves(self):
        return self.rig.any.moves

    @property
    def coordinator(self):
        return self.rig.any.context.membership.ring.coordinator

    async def hosts(self, cpu=4, **racks):
        await self.rig.add(*({"name": n, "resources": {"cpu": cpu}, "labels": {"rack": r}} for n, r in racks.items()))

    async def pool(self, name, **body):
        await put_pool(self.rig, name, body)

    async def put(self, id, on, cpu=1, **fields):
        """Place a request on these hosts, without binding it to them."""
        ready = [host.name for host in await self.all_hosts() if host.record.state == "ready"]
        others = [name for name in ready if name not in on.split()]
        await asyncio.gather(*(self.rig.any.host_edits.set_state(name, "cordoned") for name in others))
        body = {"id": id, **fields} if "members" in fields else {"id": id, "resources": {"cpu": cpu}, **fields}
        record, _ = await self.rig.send(body, via=self.rig.any.context.name)
        await asyncio.gather(*(self.rig.any.host_edits.set_state(name, "ready") for name in others))
        return record

    async def move(self, id, *hops, source=None, target=None):
        return (await self.moves.claim(MoveRequest(key(id), None, list(hops), source, target))).record

    async def confirm(self, id, *hops):
        return await self.moves.confirm(key(id), None, hops)

    async def abort(self, id, *hops):
        return await self.moves.abort(key(id), None, hops)

    async def plan(self, drain=None, **goal):
        return await self.moves.plan(Goal(AMPLE_SECONDS, drain and tuple(drain.split()), **goal))

    async def claim(self, step):
        wanted = MoveRequest(key(step.id), step.uid, step.hops, None, None, step.despite_reservation, group=step.group)
        await self.moves.claim(wanted)

    async def carry_out(self, plan):
        for step in plan.steps:
            await self.claim(step)
            await self.confirm(step.id, *step.hops)

    async def record(self, id):
        return await self.rig.any.reads.request("default", id)

    async def where(self, id):
        return where(await self.record(id))

    async def state(self, host):
        return (await self.rig.any.reads.host(host)).record.state

    async def all_hosts(self):
        return (await self.rig.any.reads.hosts(None, 1000)).items

    async def used(self):
        return {h.name: h.usage.amounts["cpu"] / 1000 for h in await self.all_hosts() if h.usage.amounts.get("cpu")}

    async def beat(self, host, grace=None):
        await self.rig[self.rig.any.context.membership.ring.owner(host)].moves.heartbeats.send(host, grace)

    async def lose(self, *hosts):
        await asyncio.gather(*(self.beat(host, GRACE) for host in hosts))
        for host in hosts:
            await soon(lambda host=host: self.state(host), "lost")


@asynccontextmanager
async def running_harness(folder, replicas=3, **pace):
    """Its ledger must pass an audit afterwards."""
    async with running_rig(folder, replicas, pace=replace(QUICK, **pace), solve_seconds=60) as rig:
        yield MoveHarness(rig)
        assert await differences(rig.any.backups.exports) == []
