"""Hosts, waiting and audits for the tests of jobs and units."""

import asyncio
import os
import tempfile
from pathlib import Path

from ringyard.backup.operations import audit_cluster, take_backup
from ringyard.cli.output import progress
from ringyard.client.settings import read_settings

OWN_USER = "root" if os.getuid() == 0 else ""
"""The --job-user under which jobs reach a test's private folder and its Python."""


def machine(name, cpu=4, **labels):
    return {"name": name, "resources": {"cpu": cpu}, "labels": labels}


def worker(name, cpu=4, **labels):
    return machine(name, cpu, **{"ringyard/worker": "true"}, **labels)


async def soon(probe, seconds=60):
    """The first true value of an asynchronous `probe`."""
    deadline = asyncio.get_running_loop().time() + seconds
    while not (value := await probe()):
        assert asyncio.get_running_loop().time() < deadline, f"still {value!r} after {seconds} s"
        await asyncio.sleep(0.03)
    return value


async def get(door, id):
    return (await door.call("GET", f"/v1/requests/{id}")).body


async def in_state(door, id, state):
    async def probe():
        request = await get(door, id)
        return request["state"] == state and request

    return await soon(probe)


async def assert_audit_passes(door):
    """And a backup is taken, which reads it back as a restore would."""
    settings = read_settings(door.url, "", 60)
    assert (await asyncio.to_thread(audit_cluster, settings, progress))[1] == []
    with tempfile.TemporaryDirectory() as folder:
        await asyncio.to_thread(take_backup, Path(folder, "backup"), settings, progress)


async def submit(door, id, run, status=201, **fields):
    reply = await door.call("POST", "/v1/requests", {"id": id, "resources": {"cpu": 0.1}, "run": run} | fields)
    assert reply.status == status, reply


async def log_of(client, id, **options):
    return (await client.read_log(id, **options)).text


async def logged(client, id, text):
    async def probe():
        return text in (log := await log_of(client, id)) and log

    return await soon(probe)
