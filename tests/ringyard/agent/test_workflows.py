"""Retries, secrets, files, slow stops, kept logs and broken hosts, on real workers."""

import base64
import shutil

import pytest

from ringyard import ApiError
from ringyard.agent import job_runner, worker
from ringyard.agent.job_folder import Limits, load
from tests.support.jobs import get, in_state, log_of, logged, soon, submit

FLAKY = {"shell": "echo try $RINGYARD_ATTEMPT; test $RINGYARD_ATTEMPT = 1", "retries": 3}


async def test_each_attempt_has_a_log_that_outlasts_the_release_and_the_agent(door, client, working):
    stop = await working()
    await submit(door, "a", FLAKY)
    assert (await in_state(door, "a", "succeeded"))["jobs"][0]["retries"] == 1
    assert [await log_of(client, "a", attempt=each) for each in (0, 1, None)] == ["try 0\n", "try 1\n", "try 1\n"]
    await client.release("a")
    assert await log_of(client, "a") == "try 1\n"
    await stop()
    await working()
    await submit(door, "a", {"shell": "echo never", "retries": 1}, resources={"cpu": 999}, wait="1h", status=202)
    await client.release("a")  # Now the coordinator does not know where to ask, as after a takeover.
    assert [await log_of(client, "a", attempt=each) for each in (0, None)] == ["try 0\n", "try 1\n"]
    for id, tenant in ("b", None), ("a", "other"):
        with pytest.raises(ApiError, match=f"has no request {id}"):
            await client.read_log(id, tenant=tenant)


async def test_a_secret_reaches_only_its_tenants_job_and_stays_nowhere(door, client, working, tmp_path, data):
    for tenant in "default", "shop":
        (tmp_path / "secrets" / tenant).mkdir(parents=True)
    (tmp_path / "secrets/default/token").write_bytes(b"\xef\xbb\xbfopen-sesame\r\n")
    (tmp_path / "secrets/default/pem").write_text("one\ntwo\n")
    (tmp_path / "secrets/shop/theirs").write_text("theirs")
    (tmp_path / "secrets/default/link").symlink_to("../shop/theirs")
    await working(secrets=tmp_path / "secrets")
    await submit(door, "a", {"shell": 'printf "%s|%s" "$A" "$B" | tr a-z A-Z', "secrets": {"A": "token", "B": "pem"}})
    for name in "theirs", "link":
        await submit(door, name, {"command": ["true"], "secrets": {"A": name}})
    await in_state(door, "a", "succeeded")
    assert await log_of(client, "a") == "OPEN-SESAME|ONE\nTWO\n"
    assert "the secret theirs is missing" in (await in_state(door, "theirs", "failed"))["cause"]
    assert "the secret link is a link that leaves" in (await in_state(door, "link", "failed"))["cause"]
    assert not [path for path in tmp_path.glob("[as][gt]*/**/*") if path.is_file() and b"sesame" in path.read_bytes()]
    assert (await client.get_host("h1")).state == "ready"


async def test_files_are_in_a_commands_folder_a_builds_context_and_a_container(door, client, working, program):
    mounted = 'for word; do case $word in --volume=*:/job:ro,z) word=${word#*=}; cat "${word%%:*}/in/a"; esac; done'
    program("docker", f'case $1 in build) cat "$4/in/a" ;; run) {mounted} ;; esac')
    await working(engines=("docker",))
    script = {"base64": base64.b64encode(b"#!/bin/sh\ncat in/a; touch in/b").decode(), "executable": True}
    for id, run in {"a": {"command": ["./go"]}, "b": {"dockerfile": "FROM x"}, "c": {"image": "x"}}.items():
        await submit(door, id, run | {"files": {"in/a": "é\n", "go": script}})
    for id in "abc":
        await in_state(door, id, "succeeded")
        assert await log_of(client, id) == "é\n"


@pytest.fixture
def checkpointing(tmp_path, monkeypatch):
    """A `run` that stops only once `go` exists, and then leaves `saved`. It holds back no job for time alone."""
    monkeypatch.setattr(worker, "STOP_SECONDS", -worker.KILL_SECONDS)
    saving = f"until [ -e {tmp_path}/go ]; do sleep 0.05; done; touch {tmp_path}/saved; exit"
    return {"shell": f"trap '{saving}' TERM; echo up; sleep 600 & wait", "stop_timeout": "5m"}


async def see_a_small_job_through(door):
    """By its end, the worker has acted on all that came before it."""
    await submit(door, "beside", {"command": ["true"]}, resources={"disk": "1Mi"})
    await in_state(door, "beside", "succeeded")


@pytest.mark.parametrize("resource", ["cpu", "memory", "gpu"])
async def test_a_job_keeps_its_room_until_it_has_stopped_and_no_more_than_that(
    door, client, working, program, tmp_path, monkeypatch, checkpointing, resource
):
    monkeypatch.setattr(job_runner.JobRunner, "stop_seconds", -worker.KILL_SECONDS)  # As if it had outlived SIGKILL.
    program("nvidia-smi", "for n in 0 1; do echo $n, GPU-$n, 00000000:3$n:00.0, 16384, 0, 0; done")
    await working()
    # The other GPU stays free, so only the device's number shows that the two jobs collide.
    held = {resource: 1 if resource == "gpu" else (await client.get_host("h1")).capacity[resource]}
    await submit(door, "a", checkpointing, resources=held)
    await logged(client, "a", "up")
    await client.release("a")
    await submit(door, "next", {"command": ["test", "-e", f"{tmp_path}/saved"]}, resources=held)
    await see_a_small_job_through(door)
    assert "jobs" not in await get(door, "next")
    (tmp_path / "go").touch()
    await in_state(door, "next", "succeeded")


async def test_no_job_grows_into_the_room_of_one_that_stops_even_under_a_new_agent(
    door, client, working, tmp_path, data, checkpointing
):
    def limits():
        return {load(path, Limits).memory for path in data.glob("jobs/*/limits")}

    async def has_limit(memory):
        return memory in limits()

    stop = await working()
    small, large = 2**28, int((await client.get_host("h1")).capacity["memory"]) // 2
    for id, run in ("a", checkpointing), ("b", {"shell": "echo up; sleep 600"}):
        await submit(door, id, run, resources={"memory": small})
        await logged(client, id, "up")
    await client.resize("a", {"memory": large})
    await soon(lambda: has_limit(large))
    await stop()
    await client.release("a")
    await client.resize("b", {"memory": large + small})
    await working()
    await see_a_small_job_through(door)
    assert large + small not in limits()
    (tmp_path / "go").touch()
    await soon(lambda: has_limit(large + small))


async def test_a_job_that_will_not_stop_is_killed_after_its_own_timeout(door, client, working, data):
    await working()
    await submit(door, "a", {"shell": "trap '' TERM; echo up; sleep 600", "stop_timeout": 0})
    await logged(client, "a", "up")
    assert '"stop_seconds":0.0' in next(data.glob("jobs/*/plan")).read_text()
    await client.release("a")

    async def ended():
        return (await client.read_log("a")).ended

    await soon(ended)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("engine", "it cannot start a container: OCI runtime create failed"),
        ("cgroup", "it cannot run a command: cannot prepare"),
        ("folder", "it cannot run a command:"),
        ("check", "its health check fails: /scratch is gone"),
    ],
)
async def test_a_broken_worker_leaves_and_its_job_runs_elsewhere(
    door, client, working, start_agent, program, tmp_path, data, fault, reason
):
    broken = "echo OCI runtime create failed >&2; echo \"See 'docker run --help'.\" >&2; exit 125"
    program("docker", f'case "$*" in run*{data}/[js]*) {broken} ;; esac')
    settings = {
        "cgroup": {"cgroup": tmp_path / "absent"},
        "check": {"health_check": program("check", "echo /scratch is gone; exit 1")},
    }
    await working(engines=("docker",), **settings.get(fault, {}))
    if fault == "folder":
        await submit(door, "before", {"command": ["true"]})
        await in_state(door, "before", "succeeded")
        shutil.rmtree(data / "jobs")
        for name in "jobs", "self-test":
            (data / name).touch()
    await submit(
        door, "a", {"image": "x"} if fault == "engine" else {"shell": "test $RINGYARD_HOST$RINGYARD_ATTEMPT = h20"}
    )
    await start_agent(name="h2", data=data / "other", work=True, interval_seconds=5, engines=("docker",))
    assert (await in_state(door, "a", "succeeded"))["jobs"][0]["host"] == "h2"
    host = await client.get_host("h1")
    assert host.state == "cordoned" and host.cordon.reason.startswith(reason)


async def test_no_job_of_a_tenant_cordons_a_sound_host(door, client, working, program):
    missing = 'echo "exec: \\"/no-such-program\\": no such file" >&2; exit 127'
    cases = f"""run*self-test*) {missing} ;;
    run*absent*) echo manifest unknown; exit 125 ;;
    run*|build*) echo OCI runtime create failed; exit 125"""
    program("docker", f'case "$*" in {cases} ;; esac')
    await working(engines=("docker",))
    runs = {"a": {"image": "absent:1"}, "b": {"image": "corrupt"}, "c": {"dockerfile": "x"}, "d": {"shell": "exit 125"}}
    for id, run in runs.items():
        await submit(door, id, run)
    causes = [(await in_state(door, id, "failed"))["cause"] for id in runs]
    assert causes[0] == "the image absent:1 did not start: manifest unknown"
    assert (await client.get_host("h1")).state == "ready"
