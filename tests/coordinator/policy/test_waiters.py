"""The chain binds the queue and preemption, and wakes waiters when it may let them through."""

import asyncio
from functools import partial

import pytest

from coordinator.policy.plugins import PluginFailed
from scheduler.model.errors import NoRoom
from tests.support.policies import add_hosts, eventually, hosts_of, plug_in, report, set_policy
from tests.support.rig import until

URL = "http://127.0.0.1:1/"


async def placed(rig, id):
    record = await rig.any.reads.request("default", id)
    return record if record.state == "placed" else None


async def wait(rig, id, **fields):
    record = (await rig.submit(id, wait="forever", **fields)).record
    assert record.state == "pending"
    return record.pending_reason


@pytest.mark.parametrize("rule", ["host.metrics.load < 0.7", "host.metrics.load < request.annotations.most"])
async def test_a_reading_that_recovers_wakes_the_waiter(rig, rule):
    ring = rig.any.context.membership.ring
    far = await rig.add_on(next(name for name in rig.replicas if name != ring.coordinator), 1)
    await add_hosts(rig, {"busy": 0.9})
    await set_policy(rig, "load", filter=rule)
    assert (await wait(rig, "x", annotations={"most": 0.7})).reasons == {"policy:load": 2}
    await report(rig, far, load=0.1)
    assert (await eventually(partial(placed, rig, "x"))).hosts == [far]


async def test_a_waiter_takes_no_freed_host_that_has_gone_bad_and_starts_when_the_policy_goes(rig):
    await add_hosts(rig, {"a": 0.1, "b": 0.2})
    await set_policy(rig, "load", filter="host.metrics.load < 0.7")
    for name in "ab":
        await rig.submit(f"on-{name}", where={"host": name})
    await wait(rig, "x")
    await report(rig, "a", load=0.9)
    await rig.release("on-a")
    await rig.release("on-b")
    assert (await eventually(partial(placed, rig, "x"))).hosts == ["b"]
    await wait(rig, "y")
    await set_policy(rig, "load", via="r3")
    assert (await eventually(partial(placed, rig, "y"))).hosts == ["a"]


async def test_a_gate_opens_with_the_clock(rig):
    await add_hosts(rig, {"h": 0.1})
    await set_policy(rig, "window", gate="now >= timestamp(int(site.opens_at))")
    await wait(rig, "x")
    await report(rig, opens_at=(opens_at := int(rig.any.context.world.wall_time()) + 1))
    assert (await eventually(partial(placed, rig, "x"))).placed_at >= opens_at


async def test_an_opened_gate_lets_its_waiters_through_in_order_at_its_pace(rig):
    await add_hosts(rig, {"h": 0.1}, cpu=100)
    await set_policy(rig, "dns", gate="site.dns", wake_rate=10)
    ids = [f"x{number:02}" for number in range(12)]
    for id in ids:
        assert (await wait(rig, id)).code == "gate_closed"
    opened_at = rig.any.context.world.wall_time()
    await report(rig, dns=True)
    starts = [(await eventually(partial(placed, rig, id))).placed_at for id in ids]
    assert starts == sorted(starts)
    assert all(at - opened_at >= (number - 2.5) / 10 for number, at in enumerate(starts))


async def test_a_plugin_without_a_timeout_is_asked_once_and_holds_up_no_other_waiter(rig):
    await add_hosts(rig, {"a": 0.1, "b": 0.1})
    await set_policy(rig, "approval", when="request.id != 'free'", url=URL, timeout="none")
    answers = {id: asyncio.get_running_loop().create_future() for id in ("x", "cancelled")}
    questions = plug_in(rig, lambda question: answers[question.spec.id])
    for id in answers:
        assert (await wait(rig, id)).code == "policy_failed"
    await wait(rig, "free", where={"host": "c"})
    await add_hosts(rig, {"c": 0.1})
    await eventually(partial(placed, rig, "free"))
    await until(lambda: len(questions) == 2)
    await rig.release("cancelled")
    await until(answers["cancelled"].cancelled)
    answers["x"].set_result(["b"])
    assert (await eventually(partial(placed, rig, "x"))).hosts == ["b"] and len(questions) == 2


async def test_a_waiter_starts_when_its_plugin_comes_back(rig):
    await add_hosts(rig, {"a": 0.1, "b": 0.1})
    await set_policy(rig, "flaky", url=URL, timeout="30s")

    async def down_at_first(_question):
        if len(questions) == 1:
            raise PluginFailed("is down")
        return ["b"]

    questions = plug_in(rig, down_at_first)
    assert (await wait(rig, "x", via="r3")).detail == "the plug-in flaky is down"
    assert (await eventually(partial(placed, rig, "x"))).hosts == ["b"]


@pytest.mark.parametrize("policy", [{"filter": "host.name == 'b'"}, {"url": URL, "timeout": "30s"}])
async def test_preemption_evicts_only_where_the_chain_allows(rig, policy):
    await add_hosts(rig, dict.fromkeys("abc", 0.1))
    for name in "abc":
        await rig.submit(f"on-{name}", where={"host": name}, preemptible=True)
    await set_policy(rig, "only-b", **policy)
    plug_in(rig, lambda _question: asyncio.sleep(0, ["b"]))
    assert hosts_of(await rig.submit("x", priority=5)) == ["b"]
    with pytest.raises(NoRoom):
        await rig.submit("y", priority=5)
    assert [bool(await placed(rig, f"on-{name}")) for name in "abc"] == [True, False, True]


async def test_a_waiter_whose_gate_closes_says_so_and_reserves_nothing(rig):
    await add_hosts(rig, {"h": 0.1}, cpu=4)
    await report(rig, dns=True)
    await set_policy(rig, "dns", when="request.id == 'nightly'", gate="site.dns")
    await rig.submit("running", cpu=2, duration="1h")
    assert (await wait(rig, "nightly", cpu=4)).code == "no_room"
    with pytest.raises(NoRoom, match="reserved"):
        await rig.submit("other", cpu=2)
    await report(rig, dns=False)
    await until(lambda: rig["r1"].context.shard.slice.rules.reservation is None)
    assert (await rig.submit("other", cpu=2)).created
