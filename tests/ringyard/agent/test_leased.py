"""`ringyard run` as a shell would start it."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from subprocess import PIPE

import psutil
import pytest

from tests.support.jobs import in_state, machine, soon
from tests.support.processes import has_ended
from tests.support.up import RINGYARD

# A child and a daemon, neither of which hears what the shell is told.
FAMILY = ("sh", "-c", "(setsid sleep 600 & echo $!); sleep 600 & echo $!; wait")


@pytest.fixture
async def run(door):
    await door.rig.add(machine("a", 1), machine("b", 1))
    started = []

    async def start(*arguments):
        launch = [*RINGYARD, "run", f"--url={door.url}", "--id=ci", *arguments]
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE}
        started.append(await asyncio.create_subprocess_exec(*launch, **pipes, start_new_session=True))
        return started[-1]

    yield start
    for process in started:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


async def outcome(process, text=b""):
    out, err = await process.communicate(text)
    return process.returncode, out.decode(), err.decode()


async def family_of(process):
    return [psutil.Process(int(await process.stdout.readline())) for _ in range(2)]


async def all_end(processes):
    async def probe():
        return all(map(has_ended, processes))

    await soon(probe)


async def test_it_waits_runs_the_command_unchanged_passes_on_its_status_and_releases(door, run):
    await door.rig.submit("earlier")
    script = "import json, os, sys; print(json.dumps([sys.argv[1:], input(), dict(os.environ)])); sys.exit(42)"
    process = await run("--cpu=1", "--count=2", "--wait=10m", sys.executable, "-c", script, "--cpu", "$HOME *")
    assert b"waiting for a place" in await process.stderr.readline()
    await door.rig.release("earlier")
    status, out, _ = await outcome(process, b"typed\n")
    arguments, typed, environment = json.loads(out)
    assert (status, arguments, typed, environment["RINGYARD_REQUEST_ID"]) == (42, ["--cpu", "$HOME *"], "typed", "ci")
    assert sorted(environment["RINGYARD_HOSTS"].split(",")) == ["a", "b"]
    assert await door.rig.ids() == []


@pytest.mark.parametrize(("flags", "cause"), [([], "--wait would queue"), (["--wait=0.2s"], "its wait ran out")])
async def test_without_a_place_it_exits_75_and_runs_nothing(door, run, flags, cause):
    await door.rig.submit("earlier", count=2)
    status, out, err = await outcome(await run("--cpu=1", *flags, "--", "echo", "ran"))
    assert (status, out, cause in err, await door.rig.ids()) == (75, "", True, ["earlier"])


async def test_an_id_that_is_anothers_is_left_alone(door, run):
    await door.rig.submit("ci")
    status, out, err = await outcome(await run("--cpu=0.5", "--", "echo", "ran"))
    assert (status, out, "other content" in err, await door.rig.ids()) == (1, "", True, ["ci"])


async def test_a_signal_while_it_waits_takes_it_out_of_the_queue(door, run):
    await door.rig.submit("earlier", count=2)
    process = await run("--cpu=1", "--wait=forever", "--", "echo", "ran")
    await process.stderr.readline()
    process.send_signal(signal.SIGINT)
    assert ((await outcome(process))[:2], await door.rig.ids()) == ((130, ""), ["earlier"])


async def test_signals_reach_the_command_and_one_that_ends_it_leaves_nothing(door, run):
    process = await run("--cpu=1", "--", "sh", "-c", f"trap 'echo heard' USR1; {FAMILY[2]}; wait")
    family = await family_of(process)
    process.send_signal(signal.SIGUSR1)
    assert await process.stdout.readline() == b"heard\n"
    process.terminate()
    assert (await process.wait(), await door.rig.ids()) == (143, [])
    assert all(map(has_ended, family))


async def test_it_renews_its_lease_and_when_it_is_killed_the_lease_frees_the_room(door, run):
    process = await run("--cpu=1", "--ttl=2s", "--", *FAMILY)
    family = await family_of(process)

    async def renewed():
        return (await door.rig.any.reads.request("default", "ci")).renewals >= 2

    await soon(renewed)
    os.killpg(process.pid, signal.SIGKILL)
    await all_end(family)
    await in_state(door, "ci", "expired")
    assert await door.rig.cores_used() == 0
    assert await outcome(await run("--cpu=1", "--ttl=2s", "--", "echo", "again")) == (0, "again\n", "")


async def test_preemption_stops_the_command_and_exits_75(door, run):
    process = await run("--cpu=1", "--count=2", "--preemptible", "--wait=forever", "--", *FAMILY)
    family = await family_of(process)
    await door.rig.submit("urgent", priority=5, wait="1m")
    status, _, err = await outcome(process)
    assert (status, "lost: a request of priority 5" in err, await door.rig.ids()) == (75, True, ["urgent"])
    assert all(map(has_ended, family))


async def test_the_command_does_not_get_the_token(run, monkeypatch):
    monkeypatch.setenv("RINGYARD_TOKEN", "ry_secret")
    status, out, _ = await outcome(await run("--cpu=1", "--", "env"))
    assert (status, "RINGYARD_HOSTS=" in out, "ry_secret" in out) == (0, True, False)


async def test_what_the_command_leaves_behind_ends_before_the_room_is_freed(door, run):
    # This one has no parent and no environment, and says when it is asked to stop.
    daemon = "(env -i setsid sh -c 'trap \"echo asked\" TERM; echo $$; while :; do sleep 0.1; done' 2>&- &)"
    process = await run("--cpu=1", "--", "sh", "-c", f"{daemon}; read line; exit 7")
    left = psutil.Process(int(await process.stdout.readline()))
    process.stdin.write(b"\n")
    assert await process.stdout.readline() == b"asked\n"
    assert await door.rig.ids() == ["ci"]
    left.kill()
    assert (await process.wait(), await door.rig.ids()) == (7, [])


async def test_a_second_run_under_one_id_does_not_share_the_place(door, run):
    family = await family_of(await run("--cpu=1", "--", *FAMILY))
    status, out, err = await outcome(await run("--cpu=1", "--", "echo", "ran"))
    assert (status, out, "another run" in err, await door.rig.ids()) == (75, "", True, ["ci"])
    assert not any(map(has_ended, family))


async def test_without_renewals_the_command_ends_before_the_lease_does(door, run):
    process = await run("--cpu=1", "--ttl=4s", "--timeout=1s", "--", "sh", "-c", f"trap '' TERM; {FAMILY[2]}")
    family = await family_of(process)
    await door.front.drain(0)

    async def expired():
        return (await door.rig.any.reads.request("default", "ci")).state == "expired"

    await soon(expired)
    assert all(map(has_ended, family))
    status, _, err = await outcome(process)
    assert (status, "could not be renewed" in err) == (75, True)


async def test_the_command_of_a_paused_run_ends_with_the_lease(door, run):
    process = await run("--cpu=1", "--ttl=2s", "--", *FAMILY)
    family = await family_of(process)
    process.send_signal(signal.SIGSTOP)
    await all_end(family)
    process.send_signal(signal.SIGCONT)
    assert await process.wait() == 75
