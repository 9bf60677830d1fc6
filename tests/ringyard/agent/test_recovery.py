"""A real worker through the loss of its ledger, and what follows: a restore, or an operator's acceptance."""

import pytest

from coordinator.jobs import service
from ring import clock_sync
from tests.ringyard.agent.test_worker import ends, started, submit
from tests.support.jobs import assert_audit_passes, get, in_state, soon
from tests.support.losable import losable_door
from tests.support.processes import has_ended
from tests.support.rig import until

pytestmark = pytest.mark.usefixtures("worker")


@pytest.fixture
async def door(tmp_path):
    async with losable_door(tmp_path) as door:
        yield door


@pytest.fixture
async def worker(working):
    return await working()


def lasting(tmp_path):
    return {"shell": f"echo $$ >> {tmp_path}/starts; exec sleep 600"}


async def refusal(caplog):
    async def probe():
        return next((line for line in caplog.messages if "accept-ledger" in line), None)

    return await soon(probe)


@pytest.mark.parametrize("gang", [False, True])
async def test_a_job_that_started_again_since_the_backup_goes_on_in_that_attempt(door, tmp_path, monkeypatch, gang):
    monkeypatch.setattr(service, "HOLD_SECONDS", 0.5)
    fails = (
        f"[ $RINGYARD_ATTEMPT$RINGYARD_INDEX != 00 ] || {{ until [ -e {tmp_path}/go ]; do sleep 0.05; done; exit 1; }}"
    )
    line = f"echo $$ >> {tmp_path}/starts; {fails}; until [ -e {tmp_path}/end ]; do sleep 0.05; done"
    await submit(door, "a", {"shell": line, "retries": 1, "gang": gang}, count=2)
    await started(tmp_path, 2)
    await door.back_up()
    (tmp_path / "go").touch()
    await started(tmp_path, 3 + gang)
    await door.lose()
    await door.restore()

    async def caught_up():
        return [job.get("retries", 0) for job in (await get(door, "a")).get("jobs", ())] == [1, int(gang)]

    await soon(caught_up)
    (tmp_path / "end").touch()
    await in_state(door, "a", "succeeded")
    assert len((tmp_path / "starts").read_text().split()) == 3 + gang
    await assert_audit_passes(door)


async def test_after_a_restore_jobs_go_on_and_none_runs_twice(door, client, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(service, "HOLD_SECONDS", 1.0)
    ledger = (await client.get_cluster()).ledger
    await submit(door, "old", lasting(tmp_path))
    old = await started(tmp_path)
    await submit(door, "cancelled", lasting(tmp_path))
    cancelled = await started(tmp_path, 2)
    await client.put_policy("shut", {"gate": "site.open > 0"})
    await client.submit(id="waiter", resources={"cpu": 0.1}, wait="1h", run={"shell": f"echo 1 >> {tmp_path}/ran"})
    await door.back_up()
    await client.report({"open": 1}, ttl="1h")
    await in_state(door, "waiter", "succeeded")
    await client.release("cancelled")
    await ends(cancelled)
    await submit(door, "new", lasting(tmp_path))
    new, uid = await started(tmp_path, 3), (await get(door, "new"))["uid"]

    await door.lose()
    assert ledger in await refusal(caplog)
    assert (await door.call("GET", "/v1/hosts")).body["items"] == []
    await door.restore()
    await door.call("PUT", "/v1/metrics/site", {"values": {"open": 1}})

    async def booked():
        return (await get(door, "new")).get("uid") == uid

    await soon(booked)
    await in_state(door, "waiter", "succeeded")
    assert "stopped between the backup" in (await in_state(door, "cancelled", "failed"))["cause"]
    await submit(door, "later", {"command": ["true"]})
    await in_state(door, "later", "succeeded")
    assert (await client.get_cluster()).ledger == ledger and await door.rig.cores_used() == 0.2
    assert not has_ended(old) and not has_ended(new)
    assert (tmp_path / "ran").read_text() == "1\n" and len((tmp_path / "starts").read_text().split()) == 3
    await assert_audit_passes(door)
    await client.release("new")
    await ends(new)


async def test_a_restarted_worker_still_waits_until_an_operator_accepts(door, worker, start_agent, tmp_path, caplog):
    await submit(door, "a", lasting(tmp_path))
    process = await started(tmp_path)
    await worker()
    await door.lose()
    await start_agent(work=True)
    command = (await refusal(caplog)).partition(": ringyard ")[2].split()
    assert not has_ended(process) and (await door.call("GET", "/v1/hosts/h1")).status == 404

    await door.command(*command)
    await ends(process)
    assert (await door.call("GET", "/v1/hosts/h1")).status == 200


async def test_a_job_without_room_goes_on_and_is_booked_when_there_is_some(door, client, tmp_path, caplog):
    whole = {"cpu": (await client.get_host("h1")).capacity["cpu"]}
    await client.submit(id="gone", resources=whole)
    await door.back_up()
    await client.release("gone")
    await submit(door, "a", lasting(tmp_path))
    process = await started(tmp_path)
    await door.lose()
    await door.restore()

    async def warned():
        return "job default/a goes on, but is not booked: host h1 has no room" in caplog.text

    async def booked():
        return (await get(door, "a")).get("state") == "placed"

    await soon(warned)
    await client.release("gone")
    await soon(booked)
    assert not has_ended(process)


async def test_a_job_is_booked_again_on_a_host_that_the_backup_has_cordoned(door, client, tmp_path):
    await client.cordon("h1")
    await door.back_up()
    await client.uncordon("h1")
    await submit(door, "a", lasting(tmp_path))
    process, uid = await started(tmp_path), (await get(door, "a"))["uid"]
    await door.lose()
    await door.restore()

    async def booked():
        return (await get(door, "a")).get("uid") == uid

    await soon(booked)
    assert (await client.get_host("h1")).state == "cordoned" and await door.rig.cores_used() == 0.1
    assert not has_ended(process)
    await assert_audit_passes(door)


async def test_an_older_copy_of_the_store_stops_no_job_and_runs_none_twice(
    door, client, worker, start_agent, tmp_path, monkeypatch
):
    monkeypatch.setattr(service, "HOLD_SECONDS", 1.0)
    await client.submit(id="new", resources={"cpu": 0.1})
    await client.release("new")  # The copy has this tombstone, and not the job that took the id next.
    await client.put_policy("shut", {"gate": "site.open > 0"})
    await client.submit(id="waiter", resources={"cpu": 0.1}, wait="1h", run={"shell": f"echo 1 >> {tmp_path}/ran"})
    await door.copy_files()
    await client.report({"open": 1}, ttl="1h")
    await in_state(door, "waiter", "succeeded")
    await submit(door, "new", lasting(tmp_path))
    process, uid = await started(tmp_path), (await get(door, "new"))["uid"]

    await worker()  # It is away while the ledger goes back, goes on, and is restarted once more.
    await door.put_files_back()
    await door.call("PUT", "/v1/metrics/site", {"values": {"open": 1}})
    await in_state(door, "waiter", "placed")
    await door.restart()
    await start_agent(work=True)

    async def booked():
        return (await get(door, "new")).get("uid") == uid

    await soon(booked)
    await in_state(door, "waiter", "succeeded")
    assert not has_ended(process) and (tmp_path / "ran").read_text() == "1\n"
    await assert_audit_passes(door)
    await client.release("new")
    await ends(process)


async def test_a_plain_restart_brings_back_nothing_that_was_released(
    door, client, worker, start_agent, tmp_path, monkeypatch
):
    monkeypatch.setattr(clock_sync, "_SAVE_SECONDS", 0.0)
    await submit(door, "released", lasting(tmp_path))
    process = await started(tmp_path)
    await submit(door, "done", {"command": ["true"]})
    await in_state(door, "done", "succeeded")
    await submit(door, "kept", lasting(tmp_path))
    kept = await started(tmp_path, 2)
    await worker()
    clock = door.rig.any.context.clock
    away_since = clock.time()
    await client.release("released")
    await client.release("done")
    await until(lambda: clock.record.time > away_since + clock_sync.SYNC_SECONDS)

    await door.restart()
    await start_agent(work=True)
    await ends(process)
    assert await door.rig.ids() == ["kept"] and not has_ended(kept)
