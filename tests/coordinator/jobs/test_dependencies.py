"""`after` and arrays, with the test in the place of the workers."""

import asyncio

import pytest

from coordinator.job_calls import JobReport
from coordinator.jobs.dependencies import DependencyController
from coordinator.jobs.progress import job_instances
from coordinator.leader.request_cache import RequestCache
from ringyard import ApiError, AsyncClient
from tests.support.jobs import assert_audit_passes, get, in_state, soon, worker
from tests.support.losable import losable_door
from tests.support.rig import running_rig

JOB = {"resources": {"cpu": 1}, "run": {"command": ["true"]}}


async def finish(client, id, state="succeeded"):
    async def probe():
        return next((job for job in (await client.pull_jobs("w")).jobs if job.request == id), None)

    await client.report_job("w", await soon(probe), attempt="a", state=state, exit_status=int(state == "failed"))


async def test_a_request_takes_no_room_until_all_before_it_have_succeeded(door, client):
    await door.rig.add(worker("w"))
    _, _, last = await client.submit_batch(
        [JOB | {"id": "a"}, JOB | {"id": "b"}, JOB | {"id": "c", "after": ["b", "a"]}]
    )
    assert (last.state, last.code, last.detail) == ("pending", "dependency", "it waits for a, b to succeed")
    await finish(client, "a")

    async def one_is_left():
        return (await get(door, "c"))["detail"] == "it waits for b to succeed"

    await soon(one_is_left)
    assert (await client.explain("c")).detail == "c is pending: it waits for b to succeed."
    assert await door.rig.cores_used() == 1
    await assert_audit_passes(door)
    await client.release("a")
    assert (await client.submit(JOB, id="c", after=["a", "b"])).uid == last.uid
    await finish(client, "b")
    await finish(client, "c")
    assert (await client.wait_for_end(last)).state == "succeeded"
    assert (await client.submit(JOB, after=["c"])).state == "placed"


async def test_it_waits_for_its_dependency_just_after_a_like_request_was_queued(door, client, monkeypatch):
    monkeypatch.setattr("coordinator.queue_signals._EXPECTED_SECONDS", 60)
    await door.rig.add(worker("w"))
    assert (await client.submit(JOB, id="a", where="host=absent", wait="1h")).state == "pending"
    dependent = await client.submit(JOB, id="b", after=["a"], wait="1h")
    assert (dependent.state, dependent.code) == ("pending", "dependency")


@pytest.mark.parametrize(
    ("end", "words"), [("failed", "failed"), ("released", "was released"), ("expired", "is expired")]
)
async def test_any_other_end_fails_the_whole_chain(door, client, end, words):
    await door.rig.add(worker("w"))
    await client.submit(JOB, id="a", **{"max_runtime": 0.3} if end == "expired" else {})
    await client.submit(JOB, id="b", after=["a"])
    await client.submit(JOB, id="c", after=["b"])
    if end == "failed":
        await finish(client, "a", end)
    elif end == "released":
        await client.release("a")
        await client.submit(JOB, id="a")  # Another holder of the id does not stand in for it.
    assert (await client.wait_for_end("c", 30)).cause == "its dependency b failed"
    assert ((failed := await client.get_request("b")).cause, failed.placed_at) == (f"its dependency a {words}", None)
    await client.submit(JOB, id="late", after=["b"])
    await in_state(door, "late", "failed")


async def test_a_release_counts_even_if_the_leader_never_had_the_dependency(door, client, monkeypatch):
    """As when a new leader has loaded the dependent, and the dependency goes before its bucket is read."""
    put, update, looked = RequestCache.put, DependencyController._update_dependents, asyncio.Event()

    async def update_and_tell(self, keys):
        await update(self, keys)
        looked.set()

    monkeypatch.setattr(RequestCache, "put", lambda self, key, node: key == "default+a" or put(self, key, node))
    monkeypatch.setattr(DependencyController, "_update_dependents", update_and_tell)
    await door.rig.add(worker("w"))
    await client.submit(JOB, id="a")
    await client.submit(JOB, id="b", after=["a"])
    await looked.wait()
    await client.release("a")
    assert (await client.wait_for_end("b", 30)).cause == "its dependency a was released"


async def test_a_success_counts_even_if_it_is_released_before_the_controller_has_seen_it(door, client, monkeypatch):
    monkeypatch.setattr(DependencyController, "_mark", lambda *_: None)
    await door.rig.add(worker("w"))
    await client.submit(JOB, id="a")
    await client.submit(JOB, id="b", after=["a"])
    await finish(client, "a")
    await client.release("a")
    await in_state(door, "b", "placed")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"after": ["nobody"]}, "has no request nobody"),
        ({"after": ["a"], "tenant": "other"}, "tenant other has no request a"),
        ({"after": ["b"]}, "cannot wait for itself"),
        ({"after": ["a"], "wait": 0}, "wait: must be above 0"),
        ({"after": ["a"], "unit": {}}, "`unit`"),
        ({"array": "sweep"}, "such as sweep-0"),
    ],
)
async def test_what_can_never_be_met_is_invalid(door, client, fields, cause):
    await door.rig.add(worker("w"))
    await client.submit(JOB, id="a")
    with pytest.raises(ApiError, match=cause) as refusal:
        await client.submit(JOB, id="b", **fields)
    assert (refusal.value.code, await door.rig.ids()) == ("invalid", ["a"])


async def test_a_dependency_survives_a_takeover(tmp_path):
    async with running_rig(tmp_path, 2) as rig:
        await rig.add(worker("w"))
        first = (await rig.send(JOB | {"id": "a"})).record
        await rig.send(JOB | {"id": "b", "after": ["a"]})
        await rig.stop(rig.any.context.membership.ring.coordinator)
        await rig.settle()
        await rig.any.leader.catch_up()
        await asyncio.sleep(0.2)
        assert (await rig.any.reads.request("default", "b")).state == "pending"
        await rig.any.jobs.report(JobReport("w", first.spec.key, next(job_instances(first)).key, "x", "succeeded", 0))

        async def placed():
            return (await rig.any.reads.request("default", "b")).grants

        await soon(placed)


async def test_a_dependency_survives_a_restore(tmp_path):
    async with losable_door(tmp_path) as door, AsyncClient(door.url) as client:
        await door.rig.add(worker("w"))
        await client.submit(JOB, id="a")
        await client.submit(JOB, id="b", after=["a"])
        await door.back_up()
        await door.lose()
        await door.restore()
        assert (await client.get_request("b")).code == "dependency"
        await finish(client, "a")
        await in_state(door, "b", "placed")
        await assert_audit_passes(door)


async def test_an_array_is_independent_requests_that_queue_as_one_kind(door, client):
    await door.rig.add(worker("w", 2))
    await client.submit(id="sweep-9", resources={})
    sent = await client.submit_array(JOB | {"id": "sweep"}, 5)
    assert sorted(each.state for each in sent) == ["pending"] * 3 + ["placed"] * 2
    assert sorted([each.id async for each in client.list_array("sweep")]) == [f"sweep-{at}" for at in range(5)]
    assert all(job.request == f"sweep-{job.array_index}" for job in (await client.pull_jobs("w")).jobs)
    assert [each.uid for each in await client.submit_array(JOB | {"id": "sweep"}, 5)] == [each.uid for each in sent]
    assert (await client.wait_for_end(sent[0], 0.05)).ended_at is None
