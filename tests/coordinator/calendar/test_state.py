"""The calendar binds inside the commit, and outlasts a takeover and a restore."""

import asyncio
import copy
import time

import pytest
from msgspec import msgpack

from coordinator.backup.validation import check_document
from coordinator.calendar import controller
from coordinator.calendar.windows import Proposal
from ring.clock import ClockRecord
from ringyard.backup.operations import restore
from scheduler.model.calendar import WINDOW, Window
from scheduler.model.config import ConfigItem
from scheduler.model.errors import Invalid, NoFit, NoRoom
from scheduler.model.records import Claim
from scheduler.model.requests import Grant, Member, RequestRecord, RequestSpec, Route
from scheduler.plan.plan import Change, Plan
from tests.coordinator.backup.ledgers import backup_bytes, opened
from tests.support.rig import running_rig, until


async def test_a_plan_that_ignores_the_calendar_is_not_committed(rig):
    name = await rig.add_on("r1", 1)
    await rig.any.windows.put(Proposal("repair", Window((), time.time() + 600)))
    context = rig["r1"].context
    await context.shard.barrier()
    record = RequestRecord(RequestSpec("x", (Member({"cpu": 1}),)), "uid", (Grant(name, 0, 1),), Route(), time.time())
    plan = Plan((Change(record.spec.key, Claim(0), None, record),), context.shard.slice.rules.config)
    with pytest.raises(NoFit, match="reservation repair"):
        await rig["r1"].applier.apply(context.membership.ring, plan)


async def test_a_new_leader_evicts_at_every_repeat(rig):
    await rig.add({"name": "h1", "resources": {"cpu": 1}})
    start = time.time() + 0.5
    await rig.any.windows.put(Proposal("often", Window((), start, start + 0.6, every=1.2)))
    await rig.submit("spot", preemptible=True, wait="1h")
    await rig.stop(rig.any.context.membership.ring.coordinator)
    await rig.settle()
    states = ["placed"]
    async with asyncio.timeout(30):
        while len(states) < 5:
            if (state := (await rig.any.reads.request("default", "spot")).state) != states[-1]:
                states.append(state)
            await asyncio.sleep(0.02)
    assert states == ["placed", "pending", "placed", "pending", "placed"]


async def test_a_window_that_passes_while_the_leader_is_stopped_wakes_its_waiters(rig):
    await rig.add({"name": "h1", "resources": {"cpu": 1}})
    end = time.time() + 1.5
    await rig.any.windows.put(Proposal("loan", Window((), end - 0.1, end, tenants=("kernel",))))
    await rig.submit("next", wait="1h")
    await asyncio.sleep(end - 0.5 - time.time())
    time.sleep(0.6)
    async with asyncio.timeout(5):
        while (await rig.any.reads.request("default", "next")).state != "placed":
            await asyncio.sleep(0.02)


async def test_one_that_has_ended_is_deleted_later(rig):
    now = time.time()
    for name, end in ("recent", now - 60), ("old", now - controller.KEPT_SECONDS - 60):
        await rig.any.windows.put(Proposal(name, Window((), end - 1, end)))
    leader = rig[rig.any.context.membership.ring.coordinator]
    await until(lambda: list(leader.context.shard.slice.config.of(WINDOW, Window)) == ["recent"])


async def test_a_jump_of_the_clock_deletes_none(rig):
    now, week = time.time(), 7 * 86_400
    context = rig[rig.any.context.membership.ring.coordinator].context
    context.clock.ago = (jumped := copy.copy(context.clock)).ago
    jumped.record = ClockRecord(gaps=((now - week, now),))
    for name, end in ("skipped", now - week / 2), ("old", now - 2 * week):
        await rig.any.windows.put(Proposal(name, Window((), end - 1, end)))
    await until(lambda: list(context.shard.slice.config.of(WINDOW, Window)) == ["skipped"])
    await asyncio.sleep(0.2)
    assert list(context.shard.slice.config.of(WINDOW, Window)) == ["skipped"]


async def test_it_binds_after_a_restore(rig, tmp_path):
    await rig.add({"name": "h1", "resources": {"cpu": 1}})
    await rig.any.windows.put(Proposal("loan", Window((), time.time() - 1, tenants=("kernel",)), count=1))
    backup = await backup_bytes(rig.any.backups.exports)
    (folder := tmp_path / "restored").mkdir()
    async with running_rig(folder, 1) as restored:
        await restore(opened(backup), restored.any.backups.restores)
        with pytest.raises(NoRoom, match="reservation:loan"):
            await restored.submit("x")
        await restored.submit("x", tenant="kernel")


@pytest.mark.parametrize("window", [Window((), 9, 5), Window((), 5, 9, every=2), Window((), float("nan"))])
def test_a_window_that_no_cluster_could_have_stored_is_refused(window):
    with pytest.raises(Invalid):
        check_document(ConfigItem(WINDOW, "bad", msgpack.encode(window)))
