"""Bookings shrink as phases end, on real replicas whose time the test moves."""

import asyncio
import time

import pytest

from ring.store import Unknown
from ring.world import World
from scheduler.model.errors import IdConflict, NoRoom
from scheduler.model.requests import PENDING
from tests.coordinator.backup.ledgers import backup_bytes, differences, opened, put_pool
from tests.support.rig import running_rig

BURST = [{"duration": "5m", "resources": {"cpu": 2}}, {"resources": {"cpu": 0.5}}]


@pytest.fixture
def skipped():
    return []


@pytest.fixture
async def rig(tmp_path, monkeypatch, skipped):
    world = World(wall_time=lambda: time.time() + sum(skipped), monotonic=lambda: time.monotonic() + sum(skipped))
    monkeypatch.setattr("tests.support.rig.World", lambda: world)
    async with running_rig(tmp_path) as running:
        yield running


@pytest.fixture
def skip(rig, skipped):
    def ahead(seconds):
        skipped.append(seconds)
        for replica in rig.replicas.values():
            replica.leader.timers.restart()

    return ahead


async def booked(rig, id, resources):
    """Wait until the first member books these units."""
    async with asyncio.timeout(30):
        while (record := await rig.any.reads.request("default", id)).spec.members[0].resources != resources:
            await asyncio.sleep(0.02)
    return record


async def assert_nothing_leaks(rig):
    assert await differences(rig.any.backups.exports) == []
    for id in await rig.ids():
        await rig.release(id, via=rig.any.context.name)
    assert await rig.cores_used() == 0
    assert await differences(rig.any.backups.exports) == []


async def test_later_work_uses_what_a_phase_frees_and_not_before(rig, skip):
    await rig.add_on("r2", 2)
    first, _ = await rig.send(build := {"id": "build", "phases": BURST})
    skip(200)
    await rig[rig.any.context.membership.ring.coordinator].leader.catch_up()
    with pytest.raises(NoRoom):
        await rig.submit("later", 1.5)
    skip(100)
    await booked(rig, "build", {"cpu": 500})
    await rig.submit("later", 1.5)
    assert await rig.cores_used() == 2
    again, created = await rig.send(build, via="r3")
    assert (again.uid, created) == (first.uid, False)
    with pytest.raises(IdConflict):
        await rig.submit("build", 0.5)
    await assert_nothing_leaks(rig)


async def test_room_for_a_larger_later_phase_is_kept_from_the_start(rig):
    await rig.add_on("r1", 2)
    await rig.send({"id": "ramp", "phases": [{"duration": "1h", "resources": {"cpu": 0.5}}, BURST[0], BURST[1]]})
    with pytest.raises(NoRoom):
        await rig.submit("short", 1, max_runtime="1m")


async def test_devices_cells_and_pools_step_down_together_across_shards(rig, skip):
    cell = {"cpu": 4, "gpu": 2}
    resources = {"cpu": 8, "gpu": 4, "gpu_memory": "64G"}
    await rig.add(*({"name": f"h{n}", "resources": resources, "cells": [cell, cell]} for n in range(6)))
    await put_pool(rig, "uplink", {"resources": {"internet": "600Mb/s"}})
    await put_pool(rig, "bucket", {"resources": {"object_storage": "1TB"}})
    fetch = {"duration": 60, "resources": {"cpu": 8, "gpu": 4, "gpu_memory": "8G"}, "shared": {"internet": "100Mb/s"}}
    phases = [fetch, {"resources": {"cpu": 2, "gpu": 2, "gpu_memory": "32G"}}]
    await rig.send({"id": "train", "count": 6, "cells": 2, "shared": {"object_storage": "10GB"}, "phases": phases})
    assert (await rig.any.pools.get("uplink")).free("internet") == 0
    skip(60)
    record = await booked(rig, "train", {"cpu": 2000, "gpu": 2000, "gpu_memory": 32 * 10**9})
    assert {(grant.devices, grant.pools) for grant in record.grants} == {(((0, 2),), (("bucket",),))}
    assert (await rig.any.pools.get("uplink")).used == {}
    rest = {"resources": {"cpu": 6, "gpu": 2, "gpu_memory": "32G"}, "shared": {"internet": "12.5MB/s"}}
    record, _ = await rig.send({"id": "rest", "count": 6, "cells": 2, **rest})
    assert {grant.devices for grant in record.grants} == {((1, 3),)}
    assert opened(await backup_bytes(rig.any.backups.exports)).counts["request"] == 2
    await assert_nothing_leaks(rig)


async def test_a_step_is_made_on_a_host_and_a_pool_that_are_past_their_capacity(rig, skip):
    host = await rig.add_on("r3", 2)
    await put_pool(rig, "licences", {"resources": {"seat": 4}})
    await rig.send({"id": "build", "phases": [BURST[0] | {"shared": {"seat": 4}}, BURST[1] | {"shared": {"seat": 2}}]})
    await rig.add({"name": host, "resources": {"cpu": 0.1}})
    await rig.any.host_edits.set_state(host, "cordoned")
    await put_pool(rig, "licences", {"resources": {"seat": 1}})
    skip(300)
    await booked(rig, "build", {"cpu": 500})
    assert (await rig.any.pools.get("licences")).used == {"seat": 2000}
    await assert_nothing_leaks(rig)


async def test_a_new_coordinator_makes_the_steps_that_were_missed_and_those_to_come(rig, skip):
    await rig.add({"name": "h", "resources": {"cpu": 4}})
    stairs = [{"duration": 100, "resources": {"cpu": cpu}} for cpu in (4, 3, 2)]
    await rig.send({"id": "stairs", "phases": [*stairs, {"resources": {"cpu": 1}}]})
    await rig.stop(rig.any.context.membership.ring.coordinator)
    skip(200)
    await rig.settle()
    await booked(rig, "stairs", {"cpu": 2000})
    assert await rig.cores_used() == 2
    skip(100)
    await booked(rig, "stairs", {"cpu": 1000})
    await assert_nothing_leaks(rig)


@pytest.mark.parametrize("lands", [True, False])
async def test_a_step_whose_outcome_is_lost_credits_once(rig, skip, lands):
    await rig.add_on("r2", 4)
    await rig.submit("other", 2)
    await rig.send({"id": "build", "phases": BURST})

    async def lose(commit, ops):
        if lands:
            await commit(ops)
        return Unknown()

    store = rig.stores[rig.any.context.membership.ring.coordinator]
    store.disturb_once("default+build", lose)
    skip(300)
    await booked(rig, "build", {"cpu": 500})
    assert store.on_commit is None and await rig.cores_used() == 2.5
    await assert_nothing_leaks(rig)


async def test_a_request_that_is_queued_again_starts_at_its_first_phase(rig, skip):
    await rig.add_on("r1", 2)
    await rig.send({"id": "build", "phases": BURST, "wait": "forever", "preemptible": True})
    skip(300)
    await booked(rig, "build", {"cpu": 500})
    await rig.submit("urgent", 2, priority=1)
    evicted = await rig.any.reads.request("default", "build")
    assert (evicted.state, evicted.spec.members[0].resources) == (PENDING, {"cpu": 2000})


async def test_the_largest_pools_and_hosts_are_booked_exactly(rig):
    most = 2**53
    await rig.add(*({"name": f"h{n}", "resources": {"scratch": most, "uplink": "800Gb/s"}} for n in range(4)))
    for number in range(4):
        await put_pool(rig, f"store{number}", {"resources": {"object_storage": most}})
    half = {"resources": {"scratch": most // 2, "uplink": "400Gb/s"}, "shared": {"object_storage": most // 2}}
    with pytest.raises(NoRoom):
        await rig.send({"id": "nine", "count": 9, **half})
    members = [{"name": "a", "count": 5, **half}, {"name": "b", "count": 3, **half}]
    await rig.send({"id": "eight", "members": members, "constraints": [{"type": "apart", "by": "host", "max": 2}]})
    with pytest.raises(NoRoom):
        await rig.send({"id": "byte", "shared": {"object_storage": "1B"}})
    assert opened(await backup_bytes(rig.any.backups.exports)).counts["pool"] == 4
    await assert_nothing_leaks(rig)


async def test_a_waiter_starts_when_a_phase_ends_and_its_own_phases_count_from_then(rig, skip):
    await rig.add_on("r2", 2.5)
    await rig.send({"id": "first", "phases": BURST})
    waiter, _ = await rig.send({"id": "second", "phases": BURST, "wait": "forever"})
    assert waiter.state == PENDING
    skip(300)
    async with asyncio.timeout(30):
        while (await rig.any.reads.request("default", "second")).state == PENDING:
            await asyncio.sleep(0.02)
    await rig[rig.any.context.membership.ring.coordinator].leader.catch_up()
    assert await rig.cores_used() == 2.5
    skip(300)
    await booked(rig, "second", {"cpu": 500})
    await assert_nothing_leaks(rig)
