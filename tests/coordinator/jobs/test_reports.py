"""The server's side of jobs, with the test in the place of the workers."""

import asyncio

import msgspec
import pytest

from ringyard import ApiError
from ringyard.server.request_parser import parse_request
from scheduler.model.errors import Invalid, TooLarge
from tests.support.jobs import assert_audit_passes, get, in_state, machine, worker

TRUE = {"command": ["true"]}


async def jobs_on(client, host):
    return (await client.pull_jobs(host)).jobs


async def code_of(call):
    with pytest.raises(ApiError) as caught:
        await call
    return caught.value.code


@pytest.mark.parametrize("shape", [{}, {"count": 2}, {"count": 2, "constraints": [{"type": "together", "by": "host"}]}])
async def test_a_job_goes_only_to_a_worker_that_serves_its_tenant(door, client, shape):
    await door.rig.add(worker("theirs", **{"ringyard/tenants": "default,shop"}))
    job = {"id": "a", "tenant": "lab", "resources": {"cpu": 1}, "run": TRUE} | shape
    refusal = (await door.call("POST", "/v1/requests", job)).body
    assert (refusal["code"], refusal["reasons"]) == ("never_fits", {"tenant": 1})
    await client.submit(job | {"tenant": "shop"})
    await client.submit({"id": "booking", "tenant": "lab", "resources": {"cpu": 1}})
    await door.rig.add(worker("any", cpu=2))
    assert {each.host for each in (await client.submit(job)).instances} == {"any"}
    for waiter in ({"id": "b"}, {"id": "c", "unit": {}}):
        late = {"tenant": "lab", "resources": {"cpu": 2}, "run": TRUE, "wait": "1h"} | waiter
        assert (await client.submit(late)).state == "pending"


async def test_a_job_goes_only_to_a_host_that_can_run_it(door, client):
    await door.rig.add(machine("plain"), worker("w"), worker("boxed", **{"ringyard/engine": "podman"}))
    placed = await client.submit({"id": "a", "count": 8, "resources": {"cpu": 1}, "run": TRUE})
    assert {each.host for each in placed.instances} == {"w", "boxed"}
    again = {name: placed.raw[name] for name in ("id", "members")}
    assert (await door.call("POST", "/v1/requests", again)).status == 200
    boxed = await client.submit({"resources": {}, "run": {"image": "python:3.12"}})
    assert [each.host for each in boxed.instances] == ["boxed"]
    assert boxed.raw["members"][0]["image"] == "python:3.12"


async def test_each_finished_job_frees_its_room_and_the_others_keep_their_numbers(door, client):
    await door.rig.add(
        worker("w1", 2) | {"resources": {"cpu": 2, "gpu": 2}}, worker("w2", 1) | {"resources": {"cpu": 1, "gpu": 1}}
    )
    await client.submit({"id": "a", "count": 3, "resources": {"cpu": 1, "gpu": 1}, "run": TRUE})
    (first, second), (third,) = await jobs_on(client, "w1"), await jobs_on(client, "w2")
    await client.report_job("w1", first, attempt="x", state="succeeded", exit_status=0)
    assert (await client.get_host("w1")).used == {"cpu": 1, "gpu": 1}
    assert await jobs_on(client, "w1") == (second,)
    assert sorted(each["index"] for each in (await get(door, "a"))["instances"]) == sorted([second.index, third.index])
    assert door.rig.any.leader.requests.used == {"default": {"cpu": 2000, "gpu": 2000}}
    newcomer = await client.submit(id="b", resources={"cpu": 1, "gpu": 1})
    assert newcomer.instances[0].gpus == first.gpus
    await client.report_job("w2", third, attempt="y", state="failed", exit_status=3)
    await client.delete_host("w2")
    await assert_audit_passes(door)

    await client.report_job("w1", second, attempt="z", state="succeeded", exit_status=0)
    ended = await get(door, "a")
    assert (ended["state"], ended["instances"]) == ("failed", [])
    assert ended["cause"] == f"1 of 3 jobs failed; main[{third.index}]: exit status 3"
    assert sorted(job["exit_status"] for job in ended["jobs"]) == [0, 0, 3]
    assert [each.id async for each in client.list_requests(state="failed")] == ["a"]
    await client.release("a")
    assert (await client.get_host("w1")).used == {"cpu": 1, "gpu": 1}
    await assert_audit_passes(door)


async def test_a_resize_and_an_explanation_ask_no_room_for_finished_jobs(door, client):
    rooms = {"w1": {"cpu": 2, "gpu": 3}, "w2": {"cpu": 1, "gpu": 1}}
    await door.rig.add(*(worker(name, lab="x") | {"resources": room} for name, room in rooms.items()))
    job = {"id": "a", "count": 3, "resources": {"cpu": 1, "gpu": 1}, "prefer": {"lab": "x"}, "run": TRUE}
    await client.submit(job)
    (first, second), (third,) = await jobs_on(client, "w1"), await jobs_on(client, "w2")
    await client.report_job("w1", first, attempt="x", state="succeeded", exit_status=0)
    await client.report_job("w2", third, attempt="y", state="succeeded", exit_status=0)
    assert (await door.call("PUT", "/v1/policies/not-w2", {"filter": "host.name != 'w2'"})).status < 300

    (left,) = (await client.resize("a", {"gpu": 3})).instances
    assert (left.index, len(left.gpus)) == (second.index, 3)
    await assert_audit_passes(door)
    with pytest.raises(ApiError) as refusal:
        await client.resize("a", {"cpu": 3})
    assert refusal.value.reasons == {"resource:cpu": 1}
    explained = await client.explain("a", host="w1")
    assert (explained.host.members[0].placed, [wish.met for wish in explained.wishes]) == (1, [True])


async def test_a_release_halfway_credits_only_what_is_still_held(door, client):
    await door.rig.add(worker("w"))
    await client.put_pool("net", {"resources": {"ip": 2}})
    await client.submit({"id": "a", "count": 2, "resources": {"cpu": 1}, "shared": {"ip": 1}, "run": TRUE})
    first, second = await jobs_on(client, "w")
    await client.report_job("w", first, attempt="x", state="succeeded", exit_status=0)
    assert (await client.get_pool("net")).used == {"ip": 1}
    await client.release("a")
    assert ((await client.get_pool("net")).used, (await client.get_host("w")).used) == ({"ip": 0}, {"cpu": 0})
    assert await code_of(client.report_job("w", second, attempt="y")) == "not_found"
    await assert_audit_passes(door)


async def test_a_set_ends_with_its_last_job_and_frees_the_members_that_run_nothing(door, client):
    await door.rig.add(worker("w"))
    members = [{"name": "vm", "resources": {"cpu": 2}}, {"name": "test", "resources": {"cpu": 1}, "run": TRUE}]
    await client.submit({"id": "a", "members": members})
    (job,) = await jobs_on(client, "w")
    await client.report_job("w", job, attempt="x", state="succeeded", exit_status=0)
    assert ((await get(door, "a"))["state"], await door.rig.cores_used()) == ("succeeded", 0)


async def test_a_job_is_claimed_once_and_only_by_its_host(door, client):
    await door.rig.add(worker("w"), worker("other", 0))
    await client.submit({"id": "a", "resources": {"cpu": 1}, "run": TRUE})
    (job,) = await jobs_on(client, "w")
    assert await jobs_on(client, "other") == ()
    assert await code_of(client.report_job("other", job, attempt="x")) == "not_found"
    for _ in range(2):
        await client.report_job("w", job, attempt="x")
    assert await code_of(client.report_job("w", job, attempt="y")) == "changed"
    assert await code_of(client.report_job("other", job, attempt="x", state="failed")) == "not_found"
    for state in ("succeeded", "failed"):  # The first end stands.
        await client.report_job("w", job, attempt="x", state=state, exit_status=0)
    assert await code_of(client.report_job("w", job, attempt="x")) == "changed"
    assert (await get(door, "a"))["state"] == "succeeded"


async def test_a_report_about_an_earlier_holder_of_the_id_changes_nothing(door, client):
    await door.rig.add(worker("w"))
    request = {"id": "a", "resources": {"cpu": 1}, "run": TRUE}
    await client.submit(request)
    (old,) = await jobs_on(client, "w")
    await client.release("a")
    await client.submit(request)
    assert await code_of(client.report_job("w", old, attempt="x", state="failed")) == "not_found"
    assert (await get(door, "a"))["state"] == "placed"


async def test_many_reports_at_once_are_all_written(door, client):
    await door.rig.add(*(worker(f"w{number}", 1) for number in range(40)))
    await client.submit({"id": "a", "count": 40, "resources": {"cpu": 1}, "run": TRUE})

    async def work(host):
        (job,) = await jobs_on(client, host)
        await client.report_job(host, job, attempt="x")
        await client.report_job(host, job, attempt="x", state="succeeded", exit_status=0)

    await asyncio.gather(*(work(f"w{number}") for number in range(40)))
    assert len((await in_state(door, "a", "succeeded"))["jobs"]) == 40
    await assert_audit_passes(door)


async def test_a_pull_waits_for_news_and_holds_no_place_among_the_calls(door, client):
    await door.rig.add(worker("w"))
    idle = await client.pull_jobs("w")
    pulling = asyncio.create_task(client.pull_jobs("w", after=idle.version, wait=40))
    await client.submit(id="no-job", resources={"cpu": 1})
    await client.pull_jobs("w")
    assert not pulling.done() and door.admission.weight == 0
    await client.submit({"id": "a", "resources": {}, "run": TRUE})
    assert [job.request for job in (await asyncio.wait_for(pulling, 30)).jobs] == ["a"]


async def test_a_log_comes_only_from_the_jobs_own_host(door, client, monkeypatch):
    await door.rig.add(worker("w"), worker("other", 0))
    await client.submit({"id": "a", "resources": {"cpu": 1}, "run": TRUE})
    assert ((page := await client.read_log("a")).text, page.ended) == ("", False)
    (job,) = await jobs_on(client, "w")
    await client.report_job("w", job, attempt="x")
    before = await client.pull_jobs("w")
    reading = asyncio.create_task(client.read_log("a", offset=7))
    (read,) = (await client.pull_jobs("w", after=before.version, wait=30)).log_reads
    assert (read.job, read.offset, (await client.pull_jobs("other")).log_reads) == (job.key, 7, ())
    assert await code_of(client.send_log("other", read, text="no", offset=7, next=9, ended=True)) == "not_found"
    await client.send_log("w", read, text="yes", offset=7, next=10, ended=False)
    assert (await reading).text == "yes"

    monkeypatch.setattr("coordinator.jobs.service.LOG_SECONDS", 0.05)
    assert await code_of(client.read_log("a")) == "worker_silent"
    assert await code_of(client.read_log("a", index=1)) == "not_found"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"run": {}}, "run: give a `command`"),
        ({"run": {"command": "make test"}}, "for a shell's line, use `shell`"),
        ({"run": {"command": []}}, "run.command: is empty"),
        ({"run": {"command": ["a"], "shell": "a"}}, "`command` cannot be combined with `shell`"),
        ({"run": {"image": "a", "service": {"ExecStart": ["a"]}}}, "`image` cannot be combined with `service`"),
        ({"run": {"image": "--privileged"}}, "run.image: '--privileged' is not an image's name"),
        ({"run": {"command": ["a\0"]}}, "NUL"),
        ({"run": TRUE | {"env": {"A B": ""}}}, "run.env: 'A B' is not the name"),
        ({"run": TRUE | {"env": {"A": 1}}}, "run.env.A: a variable's value is text"),
        ({"run": TRUE | {"workdir": "here"}}, "not an absolute path"),
        ({"run": {"comand": ["a"]}}, "run: unknown field 'comand'"),
        ({"run": {"shell": "x" * 40_000}}, "the limit is 32768"),
        ({"run": TRUE, "count": 1001}, "the limit is 1000"),
        ({"run": {"service": {"ExecStart": ["a"], "ProtectHome": ["yes"]}}}, "run.service.ProtectHome: a worker"),
        ({"run": {"image": "a", "command": ["a"], "args": ["b"]}}, "run.args: go to the entry point"),
        ({"run": {"image": "a", "env": {"A": "1\nB=2"}}}, "run.env.A: a container's variable cannot hold"),
        ({"run": {"service": {"ExecStart": ["a", "b"]}}}, "run.service.ExecStart: give one command"),
        ({"unit": {}, "count": 2}, "a unit is one instance"),
        ({"unit": {"conflicts": ["web["]}}, "unit.conflicts: 'web[' is not a pattern"),
        ({"unit": {"global": True, "machine_of": ["a"]}}, "cannot be combined with `global`"),
    ],
)
def test_a_bad_job_is_refused_by_name(fields, message):
    with pytest.raises((Invalid, TooLarge)) as caught:
        parse_request(msgspec.json.encode({"resources": {}} | fields), lambda: "x")
    assert message in caught.value.detail
