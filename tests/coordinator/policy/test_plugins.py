"""A plug-in narrows the hosts, and whatever it does wrong touches only its own requests."""

import asyncio
from unittest import mock

import pytest

from coordinator.policy import plugins
from coordinator.policy.plugins import ConcurrencyLimiter, PluginFailed
from scheduler.model.errors import NoRoom, PolicyFailed
from scheduler.policy import documents
from tests.support.policies import add_hosts, hosts_of, plug_in, set_policy
from tests.support.rig import until

URL = "http://127.0.0.1:1/"
HOSTS = dict.fromkeys("abcdef", 0.1)


async def first(question):
    return question.hosts[:1]


async def test_it_is_offered_the_hosts_with_room_that_passed_the_steps_before(rig):
    await add_hosts(rig, HOSTS | {"a": 0.9})
    await rig.submit("filler", where={"host": "b"})
    await rig.any.host_edits.set_state("c", "cordoned")
    await set_policy(rig, "load", priority=1, filter="host.metrics.load < 0.7")
    await set_policy(rig, "picky", priority=2, url=URL)
    await set_policy(rig, "later", priority=3, filter="host.name != 'f'")

    async def lying(_question):
        return ["a", "b", "c", "e", "e", "f", "unknown"]

    questions = plug_in(rig, lying)
    assert hosts_of(await rig.submit("x", via="r2")) == ["e"]
    assert [question.hosts for question in questions] == [["d", "e", "f"]]
    assert not (await rig.submit("x", via="r2")).created and len(questions) == 1
    with pytest.raises(NoRoom) as refusal:
        await rig.submit("y")
    reasons = {"cordoned": 1, "policy:load": 1, "policy:picky": 1, "policy:later": 1, "resource:cpu": 2}
    assert refusal.value.facts["reasons"] == reasons and len(questions) == 2


async def test_an_empty_answer_stops_the_chain(rig):
    await add_hosts(rig, HOSTS)
    await set_policy(rig, "no", priority=1, url=URL)
    await set_policy(rig, "never-asked", priority=2, url=URL)
    questions = plug_in(rig, lambda _question: asyncio.sleep(0, []))
    with pytest.raises(NoRoom, match="6 by policy:no"):
        await rig.submit("x")
    assert [question.name for question in questions] == ["no"]


@pytest.mark.parametrize("constraints", [[], [{"type": "apart", "by": "host"}]])
async def test_each_member_gets_its_own_answer(rig, constraints):
    await add_hosts(rig, HOSTS, cpu=4)
    await set_policy(rig, "by-member", url=URL)
    plug_in(rig, lambda question: asyncio.sleep(0, {"db": ["b"], "web": ["e"]}[question.member]))
    members = [{"name": name, "resources": {"cpu": 1}} for name in ("db", "web")]
    record = (await rig.send({"id": "x", "members": members, "constraints": constraints})).record
    assert {record.spec.members[grant.member].name: grant.host for grant in record.grants} == {"db": "b", "web": "e"}


async def test_it_chooses_again_when_a_rival_takes_its_host(rig):
    await add_hosts(rig, HOSTS)
    await set_policy(rig, "first", url=URL, timeout="30s")
    plug_in(rig, first)
    placed = await asyncio.gather(*(rig.submit(f"x{number}", via=f"r{number % 3 + 1}") for number in range(6)))
    assert sorted(host for each in placed for host in hosts_of(each)) == list(HOSTS)


async def test_a_hung_one_holds_up_no_other_ensemble(rig):
    await add_hosts(rig, HOSTS, cpu=4)
    await set_policy(rig, "slow", when="request.tenant == 'ci'", url=URL, timeout="60s")
    answer = asyncio.get_running_loop().create_future()
    questions = plug_in(rig, lambda _question: answer)
    ensemble = {"count": 2, "constraints": [{"type": "apart", "by": "host"}]}
    held = asyncio.create_task(rig.submit("x", tenant="ci", **ensemble))
    await until(lambda: questions)
    assert (await rig.submit("y", **ensemble)).record.grants and not held.done()
    answer.set_result(["a", "f"])
    assert hosts_of(await held) == ["a", "f"]


async def test_a_failure_holds_or_is_skipped(rig):
    await add_hosts(rig, {"h": 0.1})
    plug_in(rig, lambda _question: asyncio.sleep(60))
    await set_policy(rig, "slow", url=URL, timeout="20ms")
    with pytest.raises(PolicyFailed, match=r"the plug-in slow did not answer within 0\.02s") as refusal:
        await rig.submit("x")
    assert refusal.value.facts == {"policy": "slow", "reasons": {"policy:slow": 1}}
    await set_policy(rig, "slow", url=URL, timeout="20ms", on_error="skip")
    assert hosts_of(await rig.submit("x")) == ["h"]


async def test_without_a_timeout_a_request_that_does_not_wait_is_refused_unasked(rig):
    await add_hosts(rig, {"h": 0.1})
    questions = plug_in(rig, first)
    await set_policy(rig, "approval", url=URL, timeout="none", on_error="skip")
    with pytest.raises(PolicyFailed, match="approval has no timeout"):
        await rig.submit("x")
    assert not questions


async def test_a_command_is_called_from_the_coordinator(rig):
    await add_hosts(rig, HOSTS)
    plug_in(rig, first)
    await set_policy(rig, "managed", command=["pick.py", "--fast"], timeout="30s")
    coordinator = rig.any.context.membership.ring.coordinator
    other = next(name for name in rig.replicas if name != coordinator)

    async def down(_name, policy):
        raise PluginFailed(f"cannot start {policy.command[0]}")

    rig[coordinator].chain.plugins.locate = down
    with pytest.raises(PolicyFailed, match=r"the plug-in managed cannot start pick\.py"):
        await rig.submit("x", via=other)
    rig[coordinator].chain.plugins.locate = lambda _name, _policy: asyncio.sleep(0, URL)
    assert hosts_of(await rig.submit("x", via=other)) == ["a"]


async def test_a_burst_does_not_make_a_sound_plugin_late():
    clock = asyncio.get_running_loop()
    real_time, skipped = clock.time, 0.0

    async def call():
        nonlocal skipped
        async with line.turn(2):
            await asyncio.sleep(0)
            skipped += 0.5

    with mock.patch.object(clock, "time", lambda: real_time() + skipped):
        line = ConcurrencyLimiter(1)
        outcomes = await asyncio.gather(*(call() for _ in range(30)), return_exceptions=True)
    assert outcomes.count(None) > 5
    assert {str(each) for each in outcomes if each} == {"is more than 10s behind with its calls"}


async def test_calls_do_not_pile_up_before_a_hung_plugin(rig, monkeypatch):
    monkeypatch.setattr(documents, "PLUGIN_CALLS", 1)
    monkeypatch.setattr(documents, "PLUGIN_CALLS_BEHIND_STALL", 2)
    monkeypatch.setattr(plugins, "_STALL_SECONDS", 0)
    await add_hosts(rig, {"h": 0.1}, cpu=10)
    await set_policy(rig, "hung", url=URL, timeout="60s")
    answer = asyncio.get_running_loop().create_future()
    plug_in(rig, lambda _question: answer)
    calls = [asyncio.create_task(rig.submit(f"x{number}")) for number in range(4)]
    with pytest.raises(PolicyFailed, match="hung has stopped answering, and 2 calls are waiting"):
        await next(asyncio.as_completed(calls))
    answer.set_result(["h"])
    await asyncio.wait(calls)
    assert len(await rig.ids()) == 3
