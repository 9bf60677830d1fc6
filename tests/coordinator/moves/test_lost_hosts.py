"""Heartbeats, and what becomes of the work on a host that falls silent."""

import asyncio
from functools import partial

import pytest

from coordinator.moves import controller
from scheduler.model.errors import NoRoom, NotFound
from tests.coordinator.moves.harness import GRACE, QUICK, key, running_harness, soon
from tests.support.rig import until


async def listened(replica, seconds):
    """By the owner's own clock, which a loaded machine slows down."""
    heartbeats = replica.moves.heartbeats
    end = heartbeats._clock + seconds
    await until(lambda: heartbeats._clock >= end)


async def rounds(harness, count=5):
    rescheduler = harness.rig[harness.coordinator].moves.rescheduler
    end = rescheduler._round + count
    await until(lambda: rescheduler._round >= end)


async def test_only_a_host_that_opted_in_is_lost_and_it_is_counted_under_its_own_state(harness):
    await harness.hosts(a="1", b="2", c="3", never="4")
    await harness.rig.any.host_edits.set_state("b", "draining")
    await harness.rig.any.host_edits.set_state("c", "cordoned")
    await harness.lose("a")

    with pytest.raises(NoRoom) as refusal:
        await harness.rig.submit("two", 4, count=2)
    assert refusal.value.facts["reasons"] == {"lost": 1, "draining": 1, "cordoned": 1}
    await harness.beat("a", 3600)
    await harness.rig.submit("two", 4, count=2)
    with pytest.raises(NotFound):
        await harness.beat("absent")


async def test_a_second_heartbeat_is_not_answered_before_the_first_is_stored(small, monkeypatch):
    await small.hosts(a="1")
    store, go = small.rig.any.context.store, asyncio.Event()
    commit, hosts = store.commit, small.rig.any.context.shard.slice.table.hosts

    async def held_up(ops):
        if hosts["a"].record.grace:
            await go.wait()
        return await commit(ops)

    monkeypatch.setattr(store, "commit", held_up)
    first = asyncio.create_task(small.beat("a", 3600))
    await until(lambda: hosts["a"].record.grace)
    second = asyncio.create_task(small.beat("a", 3600))
    answered, _ = await asyncio.wait([first, second], timeout=0.05)
    go.set()
    await asyncio.gather(first, second)
    assert not answered


async def test_an_operators_order_outlasts_the_loss(small):
    await small.hosts(before="1", during="2", lifted="3")
    edits = small.rig.any.host_edits
    await edits.set_state("before", "cordoned")
    await edits.set_state("lifted", "cordoned")
    await small.lose("before", "during", "lifted")

    assert (await edits.set_state("during", "draining")).record.state == "lost"
    assert (await edits.set_state("lifted", "ready")).record.state == "lost"
    await small.hosts(8, before="1")
    for host, state in {"before": "cordoned", "during": "draining", "lifted": "ready"}.items():
        await small.beat(host, 3600)
        assert await small.state(host) == state


async def test_a_host_that_keeps_beating_stays_and_one_that_opts_out_does_too(small):
    await small.hosts(steady="1", out="2", silent="3")
    await small.lose("out")
    await small.beat("out", 0)
    await small.beat("silent", 2 * GRACE)
    while await small.state("silent") != "lost":
        await small.beat("steady", GRACE * 1.5)
    assert [await small.state(host) for host in ("steady", "out")] == ["ready", "ready"]


async def test_a_new_owner_watches_the_host_and_gives_it_a_whole_grace(harness):
    owner = next(name for name in ("r3", "r2") if name != harness.coordinator)
    host = await harness.rig.add_on(owner, 4)
    await harness.beat(host, 1.0)
    await harness.rig.stop(owner)
    stopped = asyncio.get_running_loop().time()

    await soon(partial(harness.state, host), "lost")
    assert asyncio.get_running_loop().time() - stopped >= 0.95


@pytest.mark.parametrize("outage", ["store", "peer"])
async def test_an_outage_loses_no_host_and_starts_the_grace_again(harness, monkeypatch, outage):
    host = await harness.rig.add_on("r2", 4)
    owner = harness.rig["r2"]
    await harness.beat(host, GRACE)
    with monkeypatch.context() as during:
        if outage == "store":
            during.setattr(harness.rig.stores["r2"], "session", None, raising=False)
        else:
            during.setattr(owner.context.link, "reaches", lambda name: name != "r3")
        await listened(owner, 2 * GRACE)
        assert await harness.state(host) == "ready"
    ended = owner.moves.heartbeats._clock

    await soon(partial(harness.state, host), "lost")
    assert owner.moves.heartbeats._clock - ended >= GRACE


async def test_only_requests_that_ask_leave_a_lost_host_and_they_keep_their_constraints(harness):
    await harness.hosts(a="1", b="2", b2="2", c="3")
    await harness.pool("licences", resources={"licence": 2})
    apart = {"constraints": [{"type": "apart", "by": "rack"}], "shared": {"licence": 1}}
    await harness.put("db", "a b", count=2, reschedule=True, **apart)
    await harness.put("stays", "a")
    before = await harness.where("db")

    await harness.lose("a")
    await soon(partial(harness.where, "db"), [host.replace("a", "c") for host in before])
    assert await harness.used() == {"a": 1, "b": 1, "c": 1}


async def test_without_room_it_stays_booked_until_room_comes_also_under_a_new_coordinator(harness):
    await harness.hosts(a="1", b="2")
    await harness.put("filler", "b", 4)
    await harness.put("web", "a", reschedule=True)
    await harness.lose("a")
    await rounds(harness)
    assert await harness.where("web") == ["a"]

    await harness.rig.stop(harness.coordinator)
    await harness.rig.release("filler", via=harness.rig.any.context.name)
    await soon(partial(harness.where, "web"), ["b"])


async def test_a_move_to_a_host_that_is_lost_is_aborted(small):
    await small.hosts(a="1", b="2")
    await small.put("web", "a", reschedule=True)
    await small.move("web")
    await small.lose("b")
    await soon(small.used, {"a": 1})


async def test_the_highest_priority_leaves_first_and_no_faster_than_the_limit(tmp_path):
    async with running_harness(tmp_path, 1, burst=2, requests_per_second=0) as harness:
        await harness.hosts(a="1", b="2")
        for priority in (1, 4, 2, 3):
            await harness.put(f"p{priority}", "a", reschedule=True, priority=priority)
        await harness.lose("a")
        await rounds(harness)
        assert [await harness.where(f"p{priority}") for priority in (1, 2, 3, 4)] == [["a"], ["a"], ["b"], ["b"]]


async def test_when_many_fall_silent_nothing_moves_until_enough_are_back(tmp_path):
    async with running_harness(tmp_path, brake_hosts=3) as harness:
        await harness.hosts(a="1", b="1", c="1", spare="2")
        await harness.put("web", "a", reschedule=True)
        await harness.lose("b", "c")
        await harness.lose("a")
        await rounds(harness)
        assert await harness.where("web") == ["a"]

        await harness.rig.any.host_edits.set_state("b", "cordoned")
        await harness.beat("b", 3600)
        await soon(partial(harness.where, "web"), ["spare"])


async def test_a_flapping_host_stays_lost_for_a_while_but_keeps_its_work(small):
    await small.hosts(a="1", b="2")
    await small.put("filler", "b", 4)
    await small.put("web", "a", reschedule=True)
    await small.lose("a")
    await small.lose("a")  # Its first heartbeat brought it back.

    await small.beat("a", 3600)
    # A round that is under way has heard of the silence alone, and would take the room.
    await until(lambda: not small.moves.rescheduler._alarmed.is_set())
    await small.rig.release("filler")
    await listened(small.rig.any, 10 * QUICK.round_seconds)
    assert (await small.state("a"), await small.where("web")) == ("lost", ["a"])


async def test_a_refused_request_is_tried_again_as_soon_as_room_comes(small, monkeypatch):
    monkeypatch.setattr(controller, "_MOST_ROUNDS_BETWEEN_TRIES", 10**9)
    await small.hosts(a="1")
    await small.put("web", "a", reschedule=True)
    await small.lose("a")
    rescheduler = small.moves.rescheduler
    await until(lambda: rescheduler._refused)
    rescheduler._refused[key("web")] = 10**9, 10**9
    await rounds(small)
    await small.hosts(b="2")
    await soon(partial(small.where, "web"), ["b"])


async def test_work_does_not_flee_to_a_host_that_has_fallen_quiet_too(small):
    await small.hosts(a="1", next="1")
    await small.hosts(64, far="2")
    await small.put("web", "a", reschedule=True)
    await small.put("filler", "next", 3)  # So that packing would choose it.
    await small.beat("next", 3600)
    small.moves.heartbeats._failure_detector.hear("next", 3600, small.moves.heartbeats._clock - 2000)

    await small.lose("a")
    await soon(partial(small.where, "web"), ["far"])
    assert await small.state("next") == "ready"


async def test_empty_hosts_that_died_long_ago_do_not_keep_the_brake_on(tmp_path):
    async with running_harness(tmp_path, 1, brake_hosts=3, written_off_seconds=GRACE) as harness:
        await harness.hosts(a="1", b="1", c="1", spare="2")
        await harness.put("web", "a", reschedule=True)
        await harness.lose("b", "c")
        await harness.lose("a")
        await soon(partial(harness.where, "web"), ["spare"])


async def test_a_request_that_cannot_be_judged_holds_up_no_other(small, monkeypatch):
    await small.hosts(a="1", b="2")
    await small.put("odd", "a", reschedule=True, priority=1)
    await small.put("sound", "a", reschedule=True)
    relocate = controller.relocate

    async def failing(trial, moved, *rest):
        if moved == key("odd"):
            raise ArithmeticError
        return await relocate(trial, moved, *rest)

    monkeypatch.setattr(controller, "relocate", failing)
    await small.lose("a")
    await soon(lambda: small.where("sound"), ["b"])
    assert await small.where("odd") == ["a"]
