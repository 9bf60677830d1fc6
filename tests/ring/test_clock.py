"""No wall clock ends work early: on real replicas, each with a wall clock that the test sets."""

import asyncio
import time
from random import Random

import pytest

from ring.clock import Clock, ClockRecord, agreed_error
from ring.world import World
from tests.support.rig import running_rig, until

HOUR = 3600
PHASES = [{"duration": "1h", "resources": {"cpu": 2}}, {"resources": {"cpu": 1}}]


@pytest.fixture
def errors(monkeypatch):
    """By how much the wall clock is ahead, for each replica in the order of starting."""
    errors, numbers = [0] * 6, iter(range(6))

    def world():
        number = next(numbers)
        return World(wall_time=lambda: time.time() + errors[number])

    monkeypatch.setattr("tests.support.rig.World", world)
    monkeypatch.setattr("ring.clock_sync.SYNC_SECONDS", 0.02)
    return errors


async def start_work(rig, via):
    await rig.add({"name": "h1", "resources": {"cpu": 3}})
    await rig.submit("running", via=via, max_runtime="1h")
    await rig.send({"id": "phased", "phases": PHASES}, via=via)
    await rig.submit("waiting", via=via, wait="1h")


async def assert_work_goes_on(rig):
    """Once a short wait has run out, so has every timer that was due before it."""
    name = rig.any.context.name
    await rig.submit(id := f"short-{len(await rig.ids())}", cpu=3, via=name, wait="0.2s")
    async with asyncio.timeout(10):
        while (await rig.any.reads.request("default", id)).state != "expired":
            await asyncio.sleep(0.02)
    records = [await rig.any.reads.request("default", id) for id in ("running", "phased", "waiting")]
    assert [record.state for record in records] == ["placed", "placed", "pending"]
    assert await rig.cores_used() == 3


async def until_ahead(rig, seconds):
    contexts = [replica.context for replica in rig.replicas.values()]
    await until(lambda: all(abs(each.world.wall_time() - time.time() - seconds) < 1 for each in contexts))


@pytest.mark.parametrize("error", [-2 * HOUR, 2 * HOUR])
async def test_a_wrong_replica_stamps_and_takes_over_with_the_clusters_time(tmp_path, errors, error):
    errors[2] = error
    async with running_rig(tmp_path, replicas=2) as rig:
        rig.start("r3")
        await start_work(rig, via="r3")
        await assert_work_goes_on(rig)
        await rig.stop("r1")
        await rig.stop("r2")
        await rig.settle()
        await assert_work_goes_on(rig)
        await until_ahead(rig, 0)


async def test_a_replica_that_was_paused_over_a_step_does_not_stamp_by_the_old_time(tmp_path, errors, monkeypatch):
    async with running_rig(tmp_path, replicas=3) as rig:
        paused = next(each for each in rig.replicas.values() if not each.context.coordinates)
        awake, sync = asyncio.Event(), paused._clock_sync._sync

        async def sync_once_awake(ring):
            await awake.wait()
            await sync(ring)

        paused._clock_sync._sync = sync_once_awake
        monkeypatch.setattr("ring.clock._TRUSTED_SECONDS", 0.2)
        await until(lambda: not paused.context.clock.current)
        errors[:3] = [2 * HOUR] * 3
        await until(lambda: any(each.context.clock.time() > time.time() + HOUR for each in rig.replicas.values()))
        stamping = asyncio.create_task(paused.context.stamp())
        await until(lambda: stamping.done() or not paused.context.clock.aligned)
        awake.set()
        assert await stamping > time.time() + HOUR


async def test_a_call_that_comes_before_the_replica_has_the_time_waits_for_it(tmp_path, errors):
    errors[1] = -2 * HOUR
    async with running_rig(tmp_path, replicas=1) as rig:
        await rig.add({"name": "h1", "resources": {"cpu": 1}})
        rig.start("r2")
        while rig.stores["r2"].session is None:
            await asyncio.sleep(0)
        assert not rig["r2"].context.clock.aligned
        record, _ = await rig.submit("first", via="r2")
        assert abs(record.submitted_at - time.time()) < 60


async def test_the_time_follows_most_clocks_and_nothing_ends_early(tmp_path, errors):
    async with running_rig(tmp_path) as rig:
        await start_work(rig, via="r2")
        for error in (2 * HOUR, -2 * HOUR, 5 * HOUR):
            errors[:3] = [0, error, error]
            await until_ahead(rig, error)
            await assert_work_goes_on(rig)
        await rig.stop(rig.any.context.membership.ring.coordinator)
        await rig.settle()
        await assert_work_goes_on(rig)


async def test_a_request_that_is_evicted_after_a_jump_keeps_the_rest_of_its_wait(tmp_path, errors):
    async with running_rig(tmp_path, replicas=1) as rig:
        await rig.add({"name": "h1", "resources": {"cpu": 1}})
        await rig.submit("batch", wait="1h", preemptible=True)
        errors[0] = 2 * HOUR
        await until_ahead(rig, 2 * HOUR)
        await rig.submit("urgent", priority=1)
        assert (await rig.any.reads.request("default", "batch")).state == "pending"


@pytest.mark.parametrize(("before", "after"), [(0, 2 * HOUR), (-2 * HOUR, 0), (2 * HOUR, 0)])
async def test_a_restart_of_the_whole_cluster_under_another_clock_ends_nothing(tmp_path, errors, before, after):
    errors[:2] = before, after
    async with running_rig(tmp_path, replicas=1) as rig:
        await start_work(rig, via="r1")
    async with running_rig(tmp_path, replicas=1) as rig:
        await assert_work_goes_on(rig)
        await until_ahead(rig, after)


def test_elapsed_never_exceeds_the_time_that_passed_whatever_the_steps():
    random, passed, stamps = Random(1), 0.0, []
    clock = Clock(World(wall_time=lambda: 2e9, monotonic=lambda: passed))
    for _ in range(400):
        stamps.append((clock.time(), passed))
        passed += random.uniform(0, 100)
        shift = random.uniform(-200, 1000)
        clock.align(clock.record.stepped(clock.time(), clock.time() + shift), shift)
        assert all(clock.elapsed(stamp) <= passed - at + 0.001 for stamp, at in stamps[::10])
    assert len(clock.record.gaps) <= 100


def test_the_time_on_both_sides_of_a_gap_counts():
    clock = Clock(World(wall_time=lambda: 9_000, monotonic=lambda: 0))
    clock.align(ClockRecord().stepped(1_000, 8_000), 0)
    assert clock.elapsed(400) == 1_598  # The gap lasts 2 s beyond the step.
    assert (clock.ago(500), clock.ago(1_600)) == (8_500, 398)


@pytest.mark.parametrize(
    ("errors", "voters", "agreed"),
    [([60], 1, 60), ([60], 3, 0), ([60, 0], 2, 0), ([60, -60, 0], 3, 0), ([-60, -9_000, 1], 3, -60), ([1, 1], 2, 0)],
)
def test_only_most_clocks_together_move_the_time(errors, voters, agreed):
    assert agreed_error(errors, voters) == agreed
