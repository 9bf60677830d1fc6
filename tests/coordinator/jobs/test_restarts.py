"""Retries, gangs and broken hosts, with the test in the place of the workers."""

import pytest

from coordinator.jobs import controller
from ringyard import ApiError
from tests.support.jobs import assert_audit_passes, get, in_state, soon, worker


def job(count=1, **run):
    return {"id": "a", "count": count, "resources": {"cpu": 1}, "run": {"command": ["true"], **run}}


async def jobs_by_index(client, *hosts):
    found = [(host, each) for host in hosts or ("w1", "w2") for each in (await client.pull_jobs(host)).jobs]
    return sorted(found, key=lambda pair: pair[1].index)


async def tell(client, placed, state="running", **more):
    host, each = placed
    await client.report_job(host, each, attempt=each.key[:8], state=state, **more)


async def begin(client, *hosts):
    for placed in await jobs_by_index(client, *hosts):
        await tell(client, placed)
    return await jobs_by_index(client, *hosts)


def awaiting(ranks):
    return {each.awaits_peers for _, each in ranks}


@pytest.fixture(autouse=True)
async def workers(door):
    await door.rig.add(worker("w1", 2), worker("w2", 2))


async def test_a_failed_job_starts_again_in_its_room_and_alone(door, client):
    await client.submit(job(2, retries=1))
    first, other = await begin(client)
    await tell(client, first, "failed", exit_status=3)
    with pytest.raises(ApiError, match="no such job"):
        await tell(client, first, "failed", exit_status=3)  # A repeat spends nothing.
    second, same = await begin(client)
    assert (second[0], second[1].retries, same[1].key) == (first[0], 1, other[1].key)
    assert await door.rig.cores_used() == 2
    await assert_audit_passes(door)
    await tell(client, second, "failed", exit_status=4)
    await tell(client, other, "succeeded", exit_status=0)
    detail = (await client.explain("a")).detail
    assert detail.startswith("a is failed: 1 of 2 jobs failed; main[0]: exit status 4. The job main[0] failed with")
    assert "in attempt 2. The job main[1] succeeded on w" in detail


async def test_a_gang_begins_when_all_are_ready_and_again_when_all_have_stopped(door, client):
    await client.submit(job(3, gang=True, retries=1))
    ranks = await jobs_by_index(client)
    assert {each.hosts for _, each in ranks} == {",".join(host for host, _ in ranks)}
    for rank in ranks:
        assert awaiting(await jobs_by_index(client)) == {True}
        await tell(client, rank)
    assert awaiting(await jobs_by_index(client)) == {False}
    await tell(client, ranks[0], "succeeded", exit_status=0)
    assert await door.rig.cores_used() == 3
    await assert_audit_passes(door)
    await tell(client, ranks[1], "failed", exit_status=1)
    again = await begin(client)
    assert [each.retries for _, each in again] == [1, 1, 1] and awaiting(again) == {True}
    assert "1 of its last start have yet to stop" in (await client.explain("a")).detail
    with pytest.raises(ApiError):
        await tell(client, ranks[2], "stopped")
    assert awaiting(await jobs_by_index(client)) == {False}
    await tell(client, again[2], "failed", exit_status=9)
    ended = await get(door, "a")
    assert [each["state"] for each in ended["jobs"]] == ["stopped", "stopped", "failed"]
    assert (ended["cause"], await door.rig.cores_used()) == ("1 of 3 jobs failed; main[2]: exit status 9", 0)
    await assert_audit_passes(door)


@pytest.mark.parametrize("retries", [0, 1])
async def test_when_one_rank_moves_all_stop(door, client, monkeypatch, retries):
    monkeypatch.setattr(controller, "KILL_SECONDS", 0)
    await client.submit(job(2, gang=True, retries=retries, stop_timeout=0.3))
    before = await begin(client)
    await client.confirm_move(await client.move("a", instances=[("main", 1)]))
    if not retries:
        assert "main[1]: it was moved, and its gang has no retry left" in (await in_state(door, "a", "failed"))["cause"]
        assert await door.rig.cores_used() == 0
        return
    after = await begin(client)
    assert {each.key for _, each in before}.isdisjoint(each.key for _, each in after)
    assert after[0][1].hosts == f"{before[0][0]},{after[1][0]}" != before[0][1].hosts

    async def begun_without_word_of_the_old_ranks():
        return awaiting(await jobs_by_index(client)) == {False}

    await soon(begun_without_word_of_the_old_ranks)
    await assert_audit_passes(door)


@pytest.mark.parametrize("request_", [job(), job() | {"wait": "1h"}, job(2), job(2, gang=True)])
async def test_a_fault_of_the_host_cordons_it_and_spends_no_retry(door, client, request_):
    await client.submit(request_)
    (broken, first), *others = await jobs_by_index(client)
    await tell(client, (broken, first), "host_fault", detail="its disk\nis full")
    host = await client.get_host(broken)
    assert (host.state, host.cordon.reason) == ("cordoned", "its disk is full")

    async def moved():
        found = await jobs_by_index(client)
        return len(found) == 1 + len(others) and broken not in dict(found) and found

    assert {each.retries for _, each in await soon(moved)} == {0}
    await client.uncordon(broken)
    with pytest.raises(ApiError):
        await tell(client, (broken, first), "host_fault", detail="a late repeat")
    assert (await client.get_host(broken)).state == "ready"
    for placed in await begin(client):
        await tell(client, placed, "succeeded", exit_status=0)
    await in_state(door, "a", "succeeded")
    await assert_audit_passes(door)


async def test_a_job_with_nowhere_else_to_go_waits_for_its_host_to_be_repaired(door, client):
    await client.submit(job() | {"where": "host=w1"})
    await tell(client, *await jobs_by_index(client), "host_fault", detail="no engine")
    assert await jobs_by_index(client) == []
    assert "on w1 wait for room on another host, as that one is broken: no engine" in (await client.explain("a")).detail
    await assert_audit_passes(door)
    await client.uncordon("w1")
    await soon(lambda: jobs_by_index(client))


@pytest.mark.parametrize(
    ("run", "cause"),
    [
        ({"secrets": {"KEY": "../shop/key"}}, "without a folder"),
        ({"secrets": {"KEY": ".."}}, "without a folder"),
        ({"secrets": {"A B": "key"}}, "not the name of a variable"),
        ({"secrets": {"KEY": "key"}, "env": {"KEY": "x"}}, "sets this variable too"),
        ({"files": {"../x": ""}}, "inside the job's folder"),
        ({"files": {"/etc/x": ""}}, "inside the job's folder"),
        ({"files": {"a": "", "a/b": ""}}, "both a file and the folder"),
        ({"files": {"a": {"executable": True}}}, "either `text` or `base64`"),
        ({"files": {"a": "x" * 2**17, "b": "x"}}, "the limit is 131072"),
        ({"files": {"Dockerfile": ""}, "dockerfile": "FROM x"}, "no file can have that name"),
        ({"retries": -1}, "retries"),
        ({"stop_timeout": "2h"}, "at most 3600s"),
    ],
)
async def test_a_run_that_is_unfit_is_refused_with_the_cause(client, run, cause):
    with pytest.raises(ApiError, match=cause):
        await client.submit(job(**run))
