import os

import aiohttp
import psutil
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer, unused_port

from ringyard import ApiError
from ringyard.agent.programs import SourceFailed, output_of
from ringyard.agent.readings import parse_values
from ringyard.cli.main import run
from tests.support.jobs import soon


async def host_with(door, test):
    async def probe():
        hosts = (await door.call("GET", "/v1/state?hosts=h1")).body.get("hosts")
        return hosts and test(hosts[0]) and hosts[0]

    return await soon(probe)


async def test_it_registers_what_it_finds_and_reports_its_use(door, start_agent, program):
    program("podman", "echo docker.io/library/python:3.12")
    program("nvidia-smi", "echo '0, GPU-a, 00000000:3B:00.0, 16384, 4096, 50'")
    await start_agent(labels={"zone": "a"}, engines=("docker", "podman"))
    host = await host_with(door, lambda host: {"cpu_used", "gpu_used"} <= host["metrics"].keys())
    assert host["resources"]["cpu"] == len(os.sched_getaffinity(0))
    assert 0 <= psutil.virtual_memory().total - host["resources"]["memory"] < 2**20
    assert (host["resources"]["gpu"], host["metrics"]["gpu_used"], host["labels"]["zone"]) == (1, 0.5, "a")
    assert "python:3.12" in host["images"] and "ringyard/worker" not in host["labels"]
    assert {"load", "iowait", "memory_used", "disk_used", "disk_free", "network_in"} <= host["metrics"].keys()
    assert 0 < host["metrics"]["memory_used"] < 1

    program("nvidia-smi", "exit 9")  # A tool's failure is not a device's absence.
    program("podman", "echo redis:7")
    host = await host_with(door, lambda host: host["images"] == ["redis:7"])
    assert host["resources"]["gpu"] == 1


async def test_an_admins_settings_outlast_the_agent_and_its_restart(door, client, start_agent):
    theirs = {"resources": {"cpu": 1, "iops": 9}, "overcommit": {"cpu": 4}, "labels": {"rack": "r1"}}
    await client.put_host("h1", theirs)
    await client.cordon("h1")
    stop = await start_agent(labels={"zone": "a", "rack": "r2"})
    await host_with(door, lambda host: "zone" in host["labels"])
    await stop()
    await start_agent(labels={"row": "7"})
    host = await host_with(door, lambda host: "row" in host["labels"])
    assert (host["state"], host["capacity"]["cpu"], host["resources"]["iops"]) == ("cordoned", 4, 9)
    assert (host["labels"]["rack"], "zone" in host["labels"], "memory" in host["resources"]) == ("r1", False, True)


async def test_an_admin_who_writes_between_its_read_and_its_write_loses_nothing(door, client, start_agent, monkeypatch):
    put_host = client.put_host

    async def after_the_admin(*arguments, **options):
        monkeypatch.setattr(client, "put_host", put_host)
        await put_host("h1", {"resources": {"cpu": 1}, "labels": {"rack": "r1"}})
        await put_host(*arguments, **options)

    monkeypatch.setattr(client, "put_host", after_the_admin)
    await start_agent(labels={"zone": "a"})
    assert (await host_with(door, lambda host: "zone" in host["labels"]))["labels"]["rack"] == "r1"
    with pytest.raises(ApiError, match="changed"):
        await put_host("h1", {"resources": {}}, if_revision="none")


async def test_a_silent_host_is_lost_and_a_deleted_one_comes_back(door, client, start_agent):
    stop = await start_agent(grace_seconds=1)
    await host_with(door, lambda host: host["metrics"])
    await stop()
    await host_with(door, lambda host: host["state"] == "lost")
    await start_agent()
    first = await host_with(door, lambda host: host["state"] == "ready")
    await client.delete_host("h1")
    await host_with(door, lambda host: host["revision"] != first["revision"] and host["metrics"])


async def test_custom_readings_come_from_each_source_and_a_bad_one_costs_only_its_own(door, start_agent, tmp_path):
    (scripts := tmp_path / "readings.d").mkdir()
    for name, body in {
        "a": "echo licences=3",
        "b": "echo broken=1; exit 1",
        "c": "echo x=nan",
        "d~": "echo old=1",
    }.items():
        (scripts / name).write_text(f"#!/bin/sh\n{body}\n")
        (scripts / name).chmod(0o755)

    async def answer(_):
        return web.json_response({"raid": "ok"})

    application, port = web.Application(), unused_port()
    application.router.add_get("/", answer)
    async with TestServer(application) as server, aiohttp.ClientSession() as session:
        await start_agent(sources=(str(scripts), str(server.make_url("/"))), listen=("127.0.0.1", port))
        await host_with(door, lambda host: {"licences", "raid", "load"} <= host["metrics"].keys())

        async def push(body, query="", **headers):
            async with session.put(f"http://127.0.0.1:{port}/readings{query}", data=body, headers=headers) as reply:
                return reply.status

        assert [await push("warm true"), await push("brief=1", "?ttl=1s"), await push("x=inf")] == [204, 204, 400]
        assert await push("page=1", Host="example.org") == 403
        metrics = (await host_with(door, lambda host: "brief" not in host["metrics"]))["metrics"]
    assert (metrics["licences"], metrics["raid"], metrics["warm"]) == (3, "ok", True)
    assert not metrics.keys() & {"broken", "x", "old", "page"}


async def test_an_unforeseen_fault_in_one_duty_is_logged_once_and_stops_nothing(door, start_agent, monkeypatch, caplog):
    faults = [KeyError("other"), ValueError("odd"), ValueError("odd")]

    def levels(_):
        if faults:
            raise faults.pop()
        return {"load": 1}

    monkeypatch.setattr("ringyard.agent.agent.levels", levels)
    await start_agent()
    await host_with(door, lambda host: "load" in host["metrics"])
    assert caplog.text.count("readings: unexpected") == 1


def test_the_forms_of_readings():
    text = "# a comment\r\na=1\r\n\r\nb: -2.5e1\nc   true\nd = '007'\ne=two words\n"
    assert parse_values(text) == {"a": 1, "b": -25, "c": True, "d": "007", "e": "two words"}
    for bad, message in (
        ("a=0,5", "decimal point"),
        ("lonely", "line 1"),
        ("a =", "line 1"),
        ('{"a": []}', "'a' is"),
        ("{", "JSON"),
        ('{"a": NaN}', "not a finite number"),
        (f'{{"a": {10**400}}}', "not a finite number"),
        (r'{"a": "\ud800"}', "surrogate"),
    ):
        with pytest.raises(SourceFailed, match=message):
            parse_values(bad)


async def test_a_script_is_bounded_in_time_and_size():
    with pytest.raises(SourceFailed, match="did not end within"):
        await output_of(["sleep", "60"], seconds=0.1)
    with pytest.raises(SourceFailed, match="more than the limit"):
        await output_of(["yes"], most_bytes=1000)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--label", "zone"], "--label: 'zone' is not KEY=VALUE"),
        (["--name", "a b"], "--name"),
        (["--readings", "/no/such/script"], "--readings"),
        (["--listen", "0.0.0.0:7390"], "loopback"),
        (["--grace", "1s"], "two intervals"),
        (["--job-user", "nobody"], "add --work"),
        (["--work", "--job-user", "no-such-user"], "no user"),
        (["--work", "--unit-user", "www-data"], "is not TENANT=USER"),
        (["--work", "--unit-user", "lab=no-such-user"], "--unit-user: there is no user"),
        (["--work", "--tenant", "a,b"], "--tenant"),
        (["--work", "--cgroup", "/no/such/group"], "--cgroup"),
    ],
)
def test_bad_settings_are_refused_before_anything_starts(flags, message, capsys, data):
    assert run(["agent", "--name=h1", f"--data={data}", f"--url=127.0.0.1:{unused_port()}", *flags]) == 2
    assert message in capsys.readouterr().err and not data.exists()
