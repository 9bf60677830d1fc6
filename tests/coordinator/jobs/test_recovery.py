"""What a restored ledger makes of workers' receipts, with the test in the place of the workers."""

import pytest

from ringyard import ApiError, AsyncClient
from tests.support.jobs import assert_audit_passes, get, in_state, worker
from tests.support.losable import losable_door

JOB = {"resources": {"cpu": 1}, "run": {"command": ["true"]}}


@pytest.fixture
async def door(tmp_path):
    async with losable_door(tmp_path) as door:
        await door.rig.add(worker("w1", 1), worker("w2", 1), worker("w3", 1))
        yield door


@pytest.fixture
async def client(door):
    async with AsyncClient(door.url) as client:
        yield client


async def claim(client, host):
    (job,) = (await client.pull_jobs(host)).jobs
    await client.report_job(host, job, attempt="a")
    return job


async def recover(client, host, job, state="running"):
    return await client.recover_job(host, job, receipt=job.receipt, attempt="a", state=state)


async def lose_and_restore(door):
    await door.lose()
    await door.restore()


async def test_a_pinned_client_gets_nothing_done_in_another_ledger_or_after_a_restore(door, client):
    await client.pin_ledger(first := await client.get_identity())
    await door.back_up()
    await door.lose()
    for _ in ("empty", "restored"):
        with pytest.raises(ApiError, match="other_ledger"):
            await client.put_hosts([worker("w9")])
        if (now := await client.get_identity()).ledger != first.ledger:
            await door.restore()
    assert now.ledger == first.ledger and now.incarnation != first.incarnation
    await client.pin_ledger(now)
    with pytest.raises(ApiError, match="not a ledger's id"):
        await client.accept_ledger("typo")


async def test_a_receipt_counts_only_on_its_host_after_a_restore_and_until_a_release(door, client):
    await door.back_up()
    await client.submit(JOB, id="a", where="host=w1")
    job = await claim(client, "w1")
    assert not (await recover(client, "w1", job)).booked
    await lose_and_restore(door)
    assert not (await recover(client, "w2", job)).booked
    assert (await recover(client, "w1", job)).booked
    await client.release("a")
    assert not (await recover(client, "w1", job)).booked


async def test_a_waiter_that_got_the_room_of_a_running_job_is_held_and_gives_way(door, client):
    await client.submit(JOB, id="first", where="host=w1")
    first = await claim(client, "w1")
    await client.submit(JOB, id="waiter", where="host=w1", wait="1h")
    await door.back_up()
    await client.submit(JOB, id="urgent", where="host=w1", wait="1h", priority=5)
    await client.report_job("w1", first, attempt="a", state="succeeded")
    await in_state(door, "urgent", "placed")
    urgent = await claim(client, "w1")
    await lose_and_restore(door)

    await recover(client, "w1", first, "succeeded")
    await in_state(door, "waiter", "placed")
    assert [(job.request, job.held) for job in (await client.pull_jobs("w1")).jobs] == [("waiter", True)]
    assert (await recover(client, "w1", urgent)).booked
    assert [job.key for job in (await client.pull_jobs("w1")).jobs] == [urgent.key]
    assert (await get(door, "waiter"))["state"] == "pending"
    await assert_audit_passes(door)


async def test_a_request_is_booked_once_the_ends_on_its_other_hosts_are_known(door, client):
    await door.back_up()
    await client.submit(JOB, id="wide", count=3)
    jobs = {host: await claim(client, host) for host in ("w1", "w2", "w3")}
    await lose_and_restore(door)
    await client.submit(count=2, resources={"cpu": 1}, where="host!=w3")
    assert "no room" in (await recover(client, "w1", jobs["w1"], "succeeded")).reason
    assert (await recover(client, "w2", jobs["w2"], "succeeded")).booked
    assert [each["host"] for each in (await get(door, "wide"))["instances"]] == ["w3"]
    await assert_audit_passes(door)


async def test_a_job_that_moved_or_took_over_an_id_replaces_what_the_backup_has(door, client):
    await client.submit(JOB, id="moved", where="host!=w3")
    await client.submit(JOB, id="again", where="host=w3")
    source = (await client.get_request("moved")).instances[0].host
    left, _ = await claim(client, source), await claim(client, "w3")
    await door.back_up()
    await door.call("POST", "/v1/requests/moved/move", {})
    await door.call("POST", "/v1/requests/moved/move/confirm")
    target = "w2" if source == "w1" else "w1"
    await client.release("again")
    uid = (await client.submit(JOB, id="again", where="host=w3")).uid
    arrived, again = await claim(client, target), await claim(client, "w3")
    await lose_and_restore(door)

    await recover(client, source, left, "stopped")
    assert (await recover(client, target, arrived)).booked and (await recover(client, "w3", again)).booked
    assert [each.host for each in (await client.get_request("moved")).instances] == [target]
    assert (await client.get_request("again")).uid == uid
    await assert_audit_passes(door)


async def test_a_job_that_grew_since_the_backup_is_not_cut_back(door, client):
    await client.submit(JOB, id="a", resources={"cpu": 0.5}, where="host=w1")
    await claim(client, "w1")
    await door.back_up()
    await client.resize("a", {"cpu": 1})
    (job,) = (await client.pull_jobs("w1")).jobs
    await lose_and_restore(door)
    assert (await recover(client, "w1", job)).booked
    assert [each.resources for each in (await client.pull_jobs("w1")).jobs] == [{"cpu": 1}]
    await assert_audit_passes(door)
