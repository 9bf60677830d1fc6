"""Jobs from end to end: submitted over HTTP, run for real, and their logs and status read back."""

import json
import os
import shutil
import sys
from decimal import Decimal
from functools import partial

import psutil
import pytest

from ringyard.agent import job_folder, job_runner, worker
from ringyard.agent.job_folder import JobFolder
from ringyard.agent.supervisor.watch import MOST_SAMPLES, UsageHistory
from ringyard.inventory.files import read_request
from scheduler.model.hosts import DRAINING, READY
from tests.support.jobs import assert_audit_passes, get, in_state, log_of, logged, soon, submit
from tests.support.processes import has_ended

UNTIL_TOLD = 'echo $$ >> "$0/starts"; while [ ! -e "$0/go" ]; do sleep 0.05; done; echo done; exit 7'


async def started(tmp_path, times=1):
    async def probe():
        pids = (tmp_path / "starts").read_text().split() if (tmp_path / "starts").exists() else []
        return len(pids) >= times and psutil.Process(int(pids[-1]))

    return await soon(probe)


async def ends(process):
    async def probe():
        return has_ended(process)

    await soon(probe)


async def test_a_job_runs_its_log_and_status_come_back_and_its_room_is_free(door, client, working, monkeypatch):
    monkeypatch.setenv("RINGYARD_TOKEN", "the-agents-own")
    await working()
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ), len(os.sched_getaffinity(0))]))"
    arguments = ["$HOME; echo *", "two words", "é"]
    run = {"command": [sys.executable, "-c", script, *arguments], "env": {"GREETING": "hello"}}
    await submit(door, "ok", run, count=2, profile="small")
    await submit(door, "bad", {"shell": "echo out; echo err >&2; exit 3"})
    await submit(door, "absent", {"command": ["no-such-program"]})

    assert [job["exit_status"] for job in (await in_state(door, "ok", "succeeded"))["jobs"]] == [0, 0]
    seen, environment, cores = json.loads(await log_of(client, "ok", index=1))
    assert (seen, cores, environment["GREETING"], environment["RINGYARD_INDEX"]) == (arguments, 1, "hello", "1")
    assert environment["CUDA_VISIBLE_DEVICES"] == "" and "RINGYARD_TOKEN" not in environment
    assert (await in_state(door, "bad", "failed"))["cause"] == "exit status 3"
    assert ((page := await client.read_log("bad")).text, page.next, page.ended) == ("out\nerr\n", 8, True)
    assert (await in_state(door, "absent", "failed"))["jobs"][0]["exit_status"] == 127
    assert "no-such-program: No such file" in await log_of(client, "absent")
    assert await door.rig.cores_used() == 0

    async def learned():
        return (await door.call("GET", "/v1/profiles/small/usage")).body.get("runs") == 2

    await soon(learned)
    await assert_audit_passes(door)


async def test_work_that_is_released_or_expires_is_stopped_with_all_that_it_started(door, client, working, tmp_path):
    await working()
    await submit(door, "a", {"shell": f"(setsid sleep 600 & echo $! >> {tmp_path}/starts); sleep 600"})
    daemon = await started(tmp_path)
    await client.release("a")
    await ends(daemon)

    trap = f"trap 'echo told; exit' TERM; echo $$ >> {tmp_path}/starts; sleep 600 & wait"
    await submit(door, "b", {"shell": trap}, ttl="1s")

    async def renewed_until_started():
        await door.call("POST", "/v1/requests/b/renew")
        return len((tmp_path / "starts").read_text().split()) == 2

    await soon(renewed_until_started)
    await logged(client, "b", "told")
    assert [job["state"] for job in (await in_state(door, "b", "expired"))["jobs"]] == ["stopped"]


async def test_a_preempted_job_stops_before_the_next_begins_and_runs_again_in_its_turn(door, client, working, tmp_path):
    await working()
    whole = {"resources": {"cpu": len(os.sched_getaffinity(0))}, "wait": "forever"}
    slow_to_end = f"trap 'sleep 0.3; touch {tmp_path}/left; exit' TERM; echo $$ >> {tmp_path}/starts; sleep 600 & wait"
    await submit(door, "low", {"shell": slow_to_end}, preemptible=True, **whole)
    first = await started(tmp_path)
    await client.submit({"id": "high", "priority": 1, "run": {"command": ["test", "-e", f"{tmp_path}/left"]}} | whole)
    await started(tmp_path, 2)
    assert has_ended(first) and (await get(door, "high"))["state"] == "succeeded"


async def test_a_peak_between_two_samples_is_learned(door, working, monkeypatch, client):
    reports, report_job = [], client.report_job

    async def recorded(*arguments, **fields):
        reports.append(fields)
        await report_job(*arguments, **fields)

    monkeypatch.setattr(client, "report_job", recorded)
    await working()
    await submit(door, "a", {"command": [sys.executable, "-Sc", "b'x' * 80 * 2**20"]})
    await in_state(door, "a", "succeeded")
    assert 80 * 2**20 < max(sample["used"]["memory"] for sample in reports[-1]["samples"]) < 160 * 2**20


async def test_a_log_of_any_bytes_comes_back_whole(door, client, working):
    await working()
    await submit(door, "a", {"shell": r"head -c 600000 /dev/zero; printf '\377end'"})
    await in_state(door, "a", "succeeded")
    text, offset = "", 0
    while (page := await client.read_log("a", offset=offset)).text:
        text, offset = text + page.text, page.next
    assert text == "\0" * 600_000 + "\N{REPLACEMENT CHARACTER}end"


async def test_a_global_service_that_had_ended_starts_again_when_its_host_is_back(door, client, working, tmp_path):
    await working()
    run = {"service": {"ExecStart": [f"/bin/sh -c 'echo 1 >> {tmp_path}/starts'"]}}
    await submit(door, "once", run, unit={"global": True}, wait="forever")
    await client.put_host("h2", {"resources": {"cpu": 1}, "labels": {"ringyard/worker": "true"}})

    async def on(*hosts):
        return sorted(grant.host for grant in (await door.rig.any.reads.request("default", "once")).grants) == [*hosts]

    async def succeeded():
        return [job["state"] for job in (await get(door, "once")).get("jobs", ())] == ["succeeded"]

    await soon(succeeded)
    await soon(partial(on, "h1", "h2"))
    await door.rig.any.host_edits.set_state("h1", DRAINING)
    await soon(partial(on, "h2"))
    await door.rig.any.host_edits.set_state("h1", READY)
    await soon(succeeded)
    assert (tmp_path / "starts").read_text() == "1\n1\n"


async def test_memory_is_held_to_the_grant(door, working):
    await working()
    hog = [sys.executable, "-c", "import time; x = b'x' * 200 * 2**20; time.sleep(600)"]
    await submit(door, "hog", {"command": hog}, resources={"memory": "64Mi"})
    (job,) = (await in_state(door, "hog", "failed"))["jobs"]
    assert (job["exit_status"], job["detail"]) == (137, "killed for using more memory than it was granted")


async def test_a_job_is_limited_to_what_it_asked_for_and_not_to_what_is_booked(door, client, working):
    await working()
    for run in "abc":
        await client.report_usage("kind", run=run, samples=[{"at": 1, "used": {"cpu": 0.01, "memory": "16Mi"}}])
    await client.put_profile("kind", {"resources": {"cpu": 0.2}})
    run = {
        "command": [
            sys.executable,
            "-c",
            "import time; x = b'x' * 64 * 2**20; time.sleep(1); print('done', flush=True); time.sleep(60)",
        ]
    }
    learned = {"profile": "kind", "book": "learned"}
    await submit(door, "asked", run, resources={"memory": "1Gi"}, **learned)
    await submit(door, "open", run, resources={}, **learned)
    await submit(
        door,
        "phased",
        run,
        phases=[{"duration": "1ms", "resources": {"memory": "1Gi"}}, {"resources": {"memory": "16Mi"}}],
    )
    for id in ("asked", "open", "phased"):
        await logged(client, id, "done")
    await client.delete_profile("kind")

    async def limits():
        return {
            job.request: (job.resources["memory"] < 2**25, job.limits) for job in (await client.pull_jobs("h1")).jobs
        }

    assert await limits() == {
        "asked": (True, {"cpu": Decimal("0.2"), "memory": 2**30}),
        "open": (True, {"cpu": Decimal("0.2")}),
        "phased": (True, {"cpu": Decimal("0.1"), "memory": 2**30}),
    }
    await client.resize("asked", {"memory": "512Mi"})
    assert (await limits())["asked"] == (False, {"cpu": Decimal("0.2"), "memory": 2**29})


async def test_a_new_job_waits_for_as_long_as_a_unit_may_take_to_stop(client, working, door, tmp_path, monkeypatch):
    monkeypatch.setattr(worker, "KILL_SECONDS", 0)
    monkeypatch.setattr(job_runner, "STOP_SECONDS", 0)
    await working()
    stop = [f"/bin/sh -c 'sleep 1.5; touch {tmp_path}/left'"]
    await submit(door, "a", {"service": {"ExecStart": ["/bin/sh -c 'echo up; sleep 60'"], "ExecStop": stop}})
    await logged(client, "a", "up")
    await client.release("a")
    await submit(door, "b", {"shell": f"ls {tmp_path}; echo end"})
    assert "left" in await logged(client, "b", "end")


async def test_a_cgroup_gets_the_limits_and_follows_a_resize(door, client, working, tmp_path):
    """A plain folder stands in for the kernel's."""
    (cgroup := tmp_path / "cgroup").mkdir()
    await working(cgroup=cgroup)
    await submit(
        door, "a", {"command": ["sh", "-c", UNTIL_TOLD, str(tmp_path)]}, resources={"cpu": 0.5, "memory": "64Mi"}
    )
    process, (group,) = await started(tmp_path), cgroup.iterdir()
    files = [(group / name).read_text() for name in ("cpu.max", "memory.max", "cgroup.procs")]
    assert files == ["50000 100000", str(64 * 2**20), str(process.pid)]
    await client.resize("a", {"cpu": 0.25, "memory": "64Mi"})

    async def smaller():
        return (group / "cpu.max").read_text() == "25000 100000"

    await soon(smaller)


async def test_a_job_that_ends_while_no_agent_runs_is_reported_and_not_run_again(door, client, working, tmp_path):
    stop = await working()
    await submit(door, "a", {"command": ["sh", "-c", UNTIL_TOLD, str(tmp_path)]})
    process = await started(tmp_path)
    await stop()
    (tmp_path / "go").touch()
    await ends(process)
    await working()
    assert (await in_state(door, "a", "failed"))["jobs"][0]["exit_status"] == 7
    assert (await log_of(client, "a"), (tmp_path / "starts").read_text()) == ("done\n", f"{process.pid}\n")


@pytest.mark.parametrize("loss", ["supervisor", "folder", "place of the folder"])
async def test_a_job_whose_end_nobody_saw_fails_and_is_not_run_again(door, working, tmp_path, data, loss):
    stop = await working()
    await submit(door, "a", {"command": ["sh", "-c", UNTIL_TOLD, str(tmp_path)]})
    process = await started(tmp_path)
    await stop()
    if loss == "supervisor":
        (supervisor := process.parent()).kill()
        await ends(supervisor)
    elif loss == "folder":
        shutil.rmtree(data)
    await working(**{"data": data / "another"} if loss == "place of the folder" else {})
    (job,) = (await in_state(door, "a", "failed"))["jobs"]
    await ends(process)
    assert job["exit_status"] is None and "nobody saw it end" in job["detail"]
    assert (tmp_path / "starts").read_text() == f"{process.pid}\n"


async def test_a_unit_runs_as_its_service_section_says(door, client, working, tmp_path):
    await working()
    (tmp_path / "env").write_text("# a comment\nFROM_FILE='a b'\n")
    (tmp_path / "web@.service").write_text(f"""
[Service]
Environment="WORDS=one two"
EnvironmentFile={tmp_path}/env
EnvironmentFile=-{tmp_path}/absent
ExecStartPre=-/bin/false
ExecStartPre=/usr/bin/printf [%%s] %i %H $WORDS ${{FROM_FILE}} > x
ExecStart=/bin/sh -c 'echo $$$$ >> {tmp_path}/starts; test -e once || {{ touch once; exit 1; }}; exec sleep 600'
ExecStop=/bin/sh -c 'echo $MAINPID $0 > {tmp_path}/stopped' $MAINPID
Restart=on-failure
KillMode=mixed
""")
    await client.submit(read_request(tmp_path / "web@7.service"))
    second = await started(tmp_path, 2)
    log = await logged(client, "web@7.service", "starting again")
    assert "[7][h1][one][two][a b][>][x]" in log and "no effect: KillMode" in log

    second.parent().kill()  # As after a reboot: a service comes back, and never runs beside its old self.
    third = await started(tmp_path, 3)
    assert has_ended(second) and (await get(door, "web@7.service"))["state"] == "placed"
    await client.release("web@7.service")
    await ends(third)
    assert (tmp_path / "stopped").read_text().split() == [str(third.pid)] * 2


@pytest.mark.parametrize(
    ("engine", "options"),
    [
        ("docker", ['--gpus="device=GPU-a,GPU-b"', "--workdir=/w", "--entrypoint=--help"]),
        (
            "podman",
            ["--device=nvidia.com/gpu=0", "--device=nvidia.com/gpu=1", "--workdir=/w", '--entrypoint=["--help"]'],
        ),
    ],
)
async def test_the_calls_that_an_engine_gets(door, client, working, program, tmp_path, data, engine, options):
    program(
        "nvidia-smi", "echo '0, GPU-a, 00000000:3B:00.0, 16384, 0, 0'; echo '1, GPU-b, 00000000:AF:00.0, 16384, 0, 0'"
    )
    stand_in = f"""printf '%s\\n' "$@" > {tmp_path}/call-$1; env > {tmp_path}/env-$1
    case $1 in
    build) cp "$4/Dockerfile" {tmp_path}; echo built ;;
    run) while [ ! -e {tmp_path}/call-stats ]; do sleep 0.05; done; sleep 0.1; echo inside ;;
    stats) echo '50.00%;100MiB / 1GiB' ;;
    rm) echo no such container; exit 1 ;;
    esac"""
    program(engine, stand_in)
    await working(engines=(engine,))
    run = {"dockerfile": "FROM scratch\n", "command": ["--help", "a b"], "env": {"DOCKER_HOST": "x"}, "workdir": "/w"}
    await submit(door, "a", run, resources={"cpu": 0.5, "memory": "1Gi", "gpu": 2})
    await in_state(door, "a", "succeeded")
    build, started, removal = ((tmp_path / f"call-{name}").read_text().splitlines() for name in ("build", "run", "rm"))
    name, image = removal[-1], build[1].removeprefix("--tag=")
    (variables,) = data.glob("jobs/*/variables")
    assert "DOCKER_HOST=x" in variables.read_text().splitlines() and variables.stat().st_mode & 0o077 == 0
    assert started == [
        *("run", f"--name={name}", "--security-opt=no-new-privileges"),
        *("--cpus=0.5", "--memory=1073741824b", "--memory-swap=1073741824b", *options),
        *(f"--env-file={variables}", image, "a b"),
    ]
    assert "DOCKER_HOST=x" not in (tmp_path / "env-run").read_text().splitlines()
    assert ((tmp_path / "Dockerfile").read_text(), await log_of(client, "a")) == ("FROM scratch\n", "built\ninside\n")


async def test_a_container_that_is_released_is_removed_and_had_no_gpu(door, client, working, program, tmp_path, data):
    stand_in = (
        f"""echo "$@" >> {tmp_path}/calls; [ $1 != run ] || {{ echo $$ >> {tmp_path}/starts; exec sleep 600; }}"""
    )
    program("podman", stand_in)
    await working(engines=("podman",))
    await submit(door, "path", {"image": "docker-archive:/root/image.tar"})
    assert "from its host's files" in (await in_state(door, "path", "failed"))["cause"]
    await submit(door, "a", {"image": "cuda", "args": ["-v"], "env": {"NVIDIA_VISIBLE_DEVICES": "all"}})
    await started(tmp_path)
    await client.release("a")

    async def removed():
        return "rm --force --volumes ringyard-" in (calls := (tmp_path / "calls").read_text()) and calls

    calls = await soon(removed)
    (variables,) = (path.read_text() for path in data.glob("jobs/*/variables"))
    assert "NVIDIA_VISIBLE_DEVICES=void" in variables and "=all" not in variables
    assert " cuda -v\n" in calls and "--entrypoint" not in calls and "archive" not in calls


async def test_a_resize_that_comes_before_its_container_exists_is_repeated(door, client, working, program, tmp_path):
    stand_in = f"""cd {tmp_path}; case $1 in
    run) echo $$ >> starts; while [ ! -e updated ]; do sleep 0.05; done ;;
    update) echo noise; [ -e refused ] || {{ touch refused; exit 1; }}; echo $2 > updated ;;
    esac"""
    program("docker", stand_in)
    await working(engines=("docker",))
    await submit(door, "a", {"image": "slow"}, resources={"cpu": 0.5})
    await started(tmp_path)
    await client.resize("a", {"cpu": 0.25})
    await in_state(door, "a", "succeeded")
    assert ((tmp_path / "updated").read_text(), await log_of(client, "a")) == ("--cpus=0.25\n", "")


async def test_commands_run_as_the_job_user(door, client, working, tmp_path):
    """Only root can be somebody else; for anyone else the agent refuses the flag."""
    await working(job_user="nobody" if os.getuid() == 0 else "")
    await submit(door, "a", {"shell": "id -u", "workdir": "/"})
    await in_state(door, "a", "succeeded")
    assert int(await log_of(client, "a")) != 0


def test_a_log_keeps_its_end_and_splits_no_character(tmp_path, monkeypatch):
    monkeypatch.setattr(job_folder, "LOG_SEGMENT_BYTES", 10)
    folder = JobFolder(tmp_path)
    for part in ("0123456789", "abcdefghi€", "xyz"):
        folder.append_log(part.encode())
    assert folder.read_log(0, 10, ended=True) == ("abcdefghi", 10, 19)
    assert folder.read_log(19, 10, ended=True) == ("€xyz", 19, 25)
    assert folder.read_log(99, 10, ended=True) == ("", 99, 99)


def test_a_long_history_stays_small_and_keeps_its_peak_and_its_work():
    history = UsageHistory()
    for second in range(10_000):
        history.add(1, 2 if second < 2500 else 0, 999 if second == 4321 else 5)
    samples = history.samples()
    spans = [now.at - before for now, before in zip(samples, [0, *(each.at for each in samples)], strict=False)]
    assert len(samples) <= MOST_SAMPLES and max(each.memory for each in samples) == 999
    assert sum(each.cpu * span for each, span in zip(samples, spans, strict=True)) == pytest.approx(5000, abs=1)
