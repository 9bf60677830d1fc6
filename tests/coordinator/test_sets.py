"""The coordinator around the solver: what it trusts, what it holds, and who waits."""

import asyncio
import string
from random import Random

import msgspec
import pytest

from coordinator.leader.batches import Batches
from coordinator.leader.garbage_collector import GarbageCollector
from ringyard.server.host_parser import parse_host, parse_pool
from ringyard.server.request_parser import parse_request
from scheduler.model.errors import TooLarge, Undecided
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.pools import Pool
from scheduler.model.records import group_path
from scheduler.model.requests import Grant
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.offers import make_offer
from scheduler.placement.table import HostTable
from scheduler.plan.checker import violations
from scheduler.solver.problem import OutOfTime
from scheduler.solver.worker import InlineRunner
from tests.support.rig import running_rig

SOFT_TOGETHER = {"type": "together", "by": "host", "soft": True}


class GatedSolver(InlineRunner):
    """Awaits `meanwhile()` during each search."""

    def __init__(self):
        super().__init__()
        self.searches, self.meanwhile = 0, lambda: asyncio.sleep(0)

    async def solve(self, problem, seconds, tenant):
        self.searches += 1
        return await self.meanwhile() or await super().solve(problem, 60, tenant)


def members(*cores):
    return [{"name": f"m{index}", "resources": {"cpu": cpu}} for index, cpu in enumerate(cores)]


@pytest.fixture
async def searching(tmp_path, monkeypatch):
    """A rig in which every set that reaches the coordinator needs a search."""
    monkeypatch.setattr("scheduler.placement.place.quick", lambda _problem: None)
    monkeypatch.setattr("scheduler.placement.small_sets._MOST_STEPS", 0)
    monkeypatch.setattr(Batches, "_decide", lambda *_: None)
    solver = GatedSolver()
    async with running_rig(tmp_path, solver=solver) as rig:
        await rig.add_on("r1", 8)
        await rig.add_on("r2", 8)
        yield rig, solver


async def test_plain_requests_and_other_sets_flow_during_a_search(searching):
    rig, solver = searching

    async def others():
        if solver.searches == 1:
            await rig.submit("plain")
            await rig.send({"id": "wish", "resources": {"cpu": 1}, "image": "x"})

    solver.meanwhile = others
    assert (await rig.send({"id": "set", "members": members(5, 5)})).created
    assert await rig.ids() == ["plain", "set", "wish"]


async def test_a_stream_of_plain_requests_cannot_starve_a_set(searching):
    rig, solver = searching
    thieves = []

    async def steal_the_room():
        thieves.append(asyncio.create_task(rig.submit(f"thief{solver.searches}", 4)))
        await asyncio.wait(thieves[-1:], timeout=1 if solver.searches > 2 else 30)

    async def give_it_back(call, *arguments):
        for number, thief in enumerate(thieves, start=1):
            if thief.done() and arguments[1].name == "offer":
                await rig.release(f"thief{number}")
        return await call(*arguments)

    link = rig[rig.any.context.membership.ring.coordinator].context.link
    link.call = lambda *arguments, call=link.call: give_it_back(call, *arguments)
    solver.meanwhile = steal_the_room
    assert (await rig.send({"id": "set", "members": members(6, 6)})).created
    await asyncio.gather(*thieves, return_exceptions=True)
    assert solver.searches == 3
    assert await rig.ids() == ["set"]


async def test_a_search_out_of_time_is_undecided_and_holds_nothing(searching):
    rig, solver = searching
    solver.meanwhile = lambda: asyncio.sleep(0, OutOfTime())
    with pytest.raises(Undecided):
        await rig.send({"id": "set", "members": members(5, 5)})
    assert (await rig.submit("one", 8)).created
    assert not any(replica.context.shard.slice.holds.by_id for replica in rig.replicas.values())


@pytest.mark.parametrize(
    "fields",
    [
        {"members": [member | {"image": "x"} for member in members(5, 5)]},
        {"members": members(1, 1), "constraints": [{"type": "apart", "by": "host"}, SOFT_TOGETHER]},
    ],
)
async def test_a_wish_is_not_undecided_when_no_worker_is_free(searching, fields):
    rig, solver = searching
    solver.meanwhile = lambda: asyncio.sleep(0, OutOfTime())
    assert len((await rig.send({"id": "set", **fields})).record.hosts) == 2


async def test_a_shard_takes_a_set_whose_wishes_are_too_much_work(searching, monkeypatch):
    rig, solver = searching
    monkeypatch.setattr("scheduler.placement.place.best_effort", lambda _problem: None)
    solver.meanwhile = lambda: asyncio.sleep(0, OutOfTime())
    assert (await rig.send({"id": "wish", "members": members(1, 1), "constraints": [SOFT_TOGETHER]})).created
    with pytest.raises(Undecided):
        await rig.send({"id": "rule", "members": members(1, 1), "constraints": [{"type": "apart", "by": "host"}]})


async def test_a_wish_for_more_hosts_than_can_be_released_gives_way(rig, monkeypatch):
    monkeypatch.setattr("scheduler.model.booking._RELEASE_BYTES", 5_000)
    await rig.add(*({"name": f"h{number}", "resources": {"cpu": 40}} for number in range(40)))
    apart = {"type": "apart", "by": "host"}
    with pytest.raises(TooLarge):
        await rig.submit("rule", count=40, constraints=[apart])
    assert (await rig.submit("wish", count=40, constraints=[apart | {"soft": True}])).created


async def test_a_sweep_during_a_search_does_not_cost_a_second_search(searching):
    rig, solver = searching
    await rig.release("absent")
    garbage_collector, epoch = GarbageCollector(rig.any.context), rig.any.context.membership.ring.epoch
    await garbage_collector.tidy(epoch)
    solver.meanwhile = lambda: garbage_collector.tidy(epoch)
    assert (await rig.send({"id": "set", "members": members(5, 5)})).created
    assert (solver.searches, rig.any.context.shard.slice.rules.sweep) == (1, 1)


async def test_a_group_follows_a_relabelled_host_and_leaves_nothing_behind(rig):
    def host(name, rack):
        return {"name": name, "resources": {"cpu": 4}, "labels": {"rack": rack}}

    rule = [{"type": "apart", "by": "rack", "group": "db"}]
    await rig.add(host("a", "old"))
    await rig.submit("first", constraints=rule)
    await rig.add(host("a", "new"), host("b", "new"), host("c", "old"))
    assert (await rig.submit("second", constraints=rule)).record.hosts == ["c"]
    await rig.release("first")
    await rig.release("second")
    garbage_collector = GarbageCollector(rig.any.context)
    for _ in range(2):
        await garbage_collector.tidy(rig.any.context.membership.ring.epoch)
    assert await rig.stores["r1"].read([group_path("default+db")]) == [None]


def spec_of(**body):
    return parse_request(msgspec.json.encode(body), lambda: "x")


def hosts_in_racks(count, per_rack):
    specs = (
        parse_host({"name": f"h{n}", "resources": {"cpu": 8}, "labels": {"rack": f"r{n // per_rack}"}})
        for n in range(count)
    )
    return {spec.name: Host(HostRecord(spec, 0), Usage(), 0) for spec in specs}


@pytest.mark.parametrize(
    "rule", [{"type": "apart", "by": "rack"}, {"type": "spread", "by": "host"}, {"type": "together", "by": "host"}]
)
def test_an_offer_does_not_grow_with_the_shard(rule):
    spec, sizes = spec_of(count=4, resources={"cpu": 1}, constraints=[rule]), []
    for count in (100, 1000):
        table = HostTable()
        for host in hosts_in_racks(count, 4).values():
            table.put(host)
        sizes.append(len(make_offer(table, spec, PlacementContext()).hosts))
    assert sizes[0] == sizes[1] <= 16


def test_an_offer_keeps_a_host_for_each_set_of_pools():
    table = HostTable()
    for host in hosts_in_racks(48, 4).values():
        table.put(host)
    pools = [Pool(parse_pool({"name": f"p{n}", "resources": {"ip": 1}, "where": {"rack": f"r{n}"}})) for n in range(10)]
    offer = make_offer(table, spec_of(count=1, resources={"cpu": 1}, shared={"ip": 1}), PlacementContext(pools=pools))
    assert sorted(table.hosts[name].spec.label("rack") for name in offer.hosts) == [f"r{n}" for n in range(10)]


async def test_the_last_of_very_many_rules_still_binds(rig):
    await rig.add(*({"name": f"h{n}", "resources": {"cpu": 8}, "labels": {"rack": f"r{n // 20}"}} for n in range(21)))
    rules = [{"type": "apart", "by": "rack", "max": most} for most in range(30, 0, -1)]
    assert "h20" in (await rig.submit("set", count=2, constraints=rules)).record.hosts


@pytest.mark.parametrize(
    ("fields", "places", "standing", "fault"),
    [
        ({"constraints": [{"type": "apart", "by": "rack"}]}, ["h0", "h1"], {}, "apart by rack"),
        ({"constraints": [{"type": "apart", "by": "rack"}]}, ["h0", "h2"], {"r1": 1}, "apart by rack"),
        ({"constraints": [{"type": "apart", "by": "row"}]}, ["h0", "h2"], {}, "apart by row"),
        ({"constraints": [{"type": "apart", "by": "rack", "between": ["m0", "m1"]}]}, ["h0", "h1"], {}, "between"),
        ({"constraints": [{"type": "together", "by": "rack"}]}, ["h0", "h2"], {}, "together"),
        ({"constraints": [{"type": "together", "by": "rack"}]}, ["h0", "h1"], {"r1": 1}, "together"),
        ({"constraints": [{"type": "spread", "by": "rack"}]}, ["h0", "h1"], {}, "spread"),
    ],
)
def test_the_checker_rejects_a_wrong_solution(fields, places, standing, fault):
    spec, grants = spec_of(members=members(1, 1), **fields), [Grant(name, n, 1) for n, name in enumerate(places)]
    (found,) = violations(spec, grants, hosts_in_racks(4, 2), {}, [(standing, {})], {spec.constraints[0]: ["r0", "r1"]})
    assert fault in found


def test_the_checker_rejects_a_pool_that_the_host_does_not_reach():
    pools = {"net": Pool(parse_pool({"name": "net", "resources": {"ip": 4}, "where": {"rack": "r1"}}))}

    def faults(host):
        grants = [Grant(host, 0, 1, pools=(("net",),))]
        return list(violations(spec_of(shared={"ip": 1}), grants, hosts_in_racks(4, 2), pools, [], {}))

    assert (len(faults("h0")), faults("h2")) == (1, [])


async def test_a_group_reaches_the_limit_on_hosts_with_names_that_do_not_compress(rig):
    random, letters = Random(1), string.ascii_letters + string.digits + "._:@-"
    await rig.add(
        *({"name": "h" + "".join(random.choices(letters, k=62)), "resources": {"cpu": 4}} for _ in range(2500))
    )
    rule = {"type": "apart", "by": "host", "max": 4, "group": "wide"}
    assert len((await rig.submit("all", count=10_000, constraints=[rule])).record.hosts) == 2500
    await rig.release("all")
    assert await rig.ids() == []
