"""Policies, the queue's reservation, jobs and units, as they bear on moves."""

import asyncio
from functools import partial

import pytest

from coordinator.job_calls import JobReport
from coordinator.jobs.progress import job_key, with_reports
from coordinator.moves import controller
from coordinator.moves.plans import Hop
from ringyard.api.decoding import convert
from ringyard.api.policies import PolicyBody
from ringyard.server.policy_routes import policy_of
from scheduler.model.config import ConfigChange
from scheduler.model.errors import GateClosed, NoRoom
from tests.coordinator.moves.harness import hops, key, soon, where
from tests.support.jobs import worker
from tests.support.rig import until


async def put_policy(harness, name, **body):
    await harness.rig.any.config.change([ConfigChange("policy", name, policy_of(convert(body, PolicyBody), name))])


async def test_filters_and_gates_bind_the_target(harness):
    await harness.hosts(a="1", b="2", c="3")
    await harness.put("web", "a")
    await put_policy(harness, "not-two", filter="host.labels.rack != '2'")

    with pytest.raises(NoRoom, match="policy:not-two"):
        await harness.move("web", target="b")
    assert hops(await harness.plan(drain="a")) == [("web", "a", "c")]
    await put_policy(harness, "freeze", gate="false")
    with pytest.raises(GateClosed):
        await harness.move("web")
    assert [each.code for each in (await harness.plan(drain="a")).stuck] == ["gate_closed"]


async def test_a_claim_that_is_repeated_after_a_gate_has_closed_still_stands(harness):
    await harness.hosts(a="1", b="2")
    await harness.put("web", "a")
    claimed = await harness.move("web")
    await put_policy(harness, "freeze", gate="false")
    assert claimed.moves and await harness.move("web") == claimed


async def test_a_plug_in_is_heard_for_the_member_that_moves(small):
    await small.hosts(a="1", b="2", c="3")
    members = [{"name": "first", "resources": {"cpu": 1}}, {"name": "second", "resources": {"cpu": 1}}]
    await small.put("pair", "a", members=members)

    async def answer(_url, question):
        return ["b"] if question.member == "first" else ["c"]

    small.rig.any.chain.plugins.post = answer
    await put_policy(small, "ask", url="http://127.0.0.1/never-called")
    assert hops(await small.plan(drain="a")) == [("pair", "a", "b"), ("pair", "a", "c")]
    await small.move("pair", Hop("second", 0))
    assert where(await small.confirm("pair")) == ["a", "c"]


async def test_reserved_hosts_take_only_the_moves_that_admit_their_waiter(small):
    await small.hosts(a="1", b="2")
    await small.put("fixed", "a", where={"rack": "1"}, duration="1h")
    await small.put("web", "b", duration="2h")
    waiter, _ = await small.rig.submit("big", 4, wait="forever")
    await until(lambda: small.rig.any.context.shard.slice.rules.reservation)

    with pytest.raises(NoRoom, match="ruled out by reserved"):
        await small.move("web", target="a")
    await small.carry_out(await small.plan(admit=waiter.spec))
    await soon(partial(small.where, "big"), ["b"])


async def test_a_job_that_ends_drops_out_of_its_move_and_is_not_moved_again(small):
    await small.rig.add(worker("a"), worker("b"))
    await small.put("batch", "a", count=2, run={"command": ["true"]})
    (step,) = (await small.plan(drain="a")).steps
    claimed = await small.move("batch", *step.hops)

    ended = JobReport("a", key("batch"), job_key(claimed, 0, 0, "a"), "first", "succeeded", 0, "")
    await small.rig.any.lifecycle.amend(key("batch"), None, lambda record: with_reports(record, [ended], 1.0)[0])
    assert where(await small.confirm("batch", *step.hops)) == ["a", "b"]
    assert [(hop.index, hop.target) for hop in (await small.plan(drain="b")).steps[0].hops] == [(1, "a")]


async def test_a_unit_is_left_to_its_reconciler(small):
    await small.hosts(a="1", b="2")
    await small.put("unit", "a", unit={})

    plan = await small.plan(drain="a")
    assert (plan.steps, [each.code for each in plan.stuck]) == ([], ["unit"])


async def test_a_refusal_says_what_binds_only_a_move(small):
    await small.hosts(a="1", b="2")
    await small.put("tied", "a", constraints=[{"type": "together", "by": "rack", "group": "near"}])
    await small.put("free", "a")
    await small.put("fixed", "b", where={"rack": "2"})

    with pytest.raises(NoRoom, match=r"1 by group:near\); the group near holds it to its rack"):
        await small.move("tied")
    plan = await small.plan()
    assert (plan.steps, [(each.id, each.host) for each in plan.stuck]) == ([], [("fixed", "b")])


async def test_a_hung_plug_in_keeps_no_other_request_on_a_lost_host(small, monkeypatch):
    monkeypatch.setattr(controller, "_PLUGIN_SECONDS", 0.01)
    await small.hosts(cpu=8, a="1", b="2")
    for id in (*(f"ci-{number}" for number in range(7)), "web"):
        await small.rig.submit(id, reschedule=True, prefer={"host": "a"})
    answer = asyncio.get_running_loop().create_future()
    small.rig.any.chain.plugins.post = lambda _url, _question: asyncio.shield(answer)
    await put_policy(small, "slow", when="request.id != 'web'", url="http://127.0.0.1:1/", timeout="60s")
    await small.lose("a")

    async def is_on_b(id):
        return (await small.record(id)).hosts == ["b"]

    await soon(partial(is_on_b, "web"), True)
    answer.set_result(["b"])
    await soon(partial(is_on_b, "ci-6"), True)
