"""A real agent in this process, with real supervisors and commands. No test reaches a real container engine."""

import asyncio
import contextlib
import os
import sys

import psutil
import pytest

from ringyard import AsyncClient
from ringyard.agent.agent import Agent
from ringyard.agent.settings import AgentSettings
from tests.support.door import running_door
from tests.support.jobs import OWN_USER, soon


@pytest.fixture(autouse=True)
def program(tmp_path, monkeypatch):
    """Put a shell script on PATH, ahead of all else. Engines and GPU tools start out as scripts that fail."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def write(name, body):
        (draft := folder / f".{name}").write_text(f"#!/bin/sh\n{body}\n")
        draft.chmod(0o755)
        return draft.replace(folder / name)

    for name in ("docker", "podman"):
        write(name, "exit 1")
    write("nvidia-smi", "exit 0")
    return write


@pytest.fixture
async def door(tmp_path):
    async with running_door(tmp_path / "store") as door:
        yield door


@pytest.fixture
async def client(door):
    async with AsyncClient(door.url) as client:
        yield client


@pytest.fixture
def data(tmp_path):
    """The agent's folder. Whatever a test leaves running under it is ended."""
    yield tmp_path / "agent"
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[:1] == [sys.executable] and process.cmdline()[-1].startswith(
                f"{tmp_path}/agent/jobs/"
            ):
                for each in (*process.children(recursive=True), process):
                    each.kill()


@pytest.fixture
async def start_agent(client, data):
    """Returns the function that stops it."""
    running = []

    async def stop():
        for task in running:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def start(**settings):
        usual = {"name": "h1", "data": data, "interval_seconds": 0.1, "job_user": OWN_USER}
        settings = AgentSettings(**usual | settings)
        running.append(asyncio.create_task(Agent(client, settings).run()))
        return stop

    yield start
    await stop()


@pytest.fixture
async def working(door, start_agent):
    async def start(**settings):
        stop = await start_agent(work=True, interval_seconds=5, **settings)

        async def registered():
            return (await door.call("GET", "/v1/hosts/h1")).status == 200

        await soon(registered)
        return stop

    return start
