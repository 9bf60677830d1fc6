"""One managed plug-in's process, under a supervisor in this process."""

import asyncio
import json
import time
from contextlib import asynccontextmanager

import psutil
import pytest

from ringyard.managed.plugins import PluginProcess, PluginSettings
from tests.ringyard.managed.plugins import copies, install
from tests.support.processes import has_ended
from tests.support.rig import until


@asynccontextmanager
async def running(folder, *command, lease_seconds=60, **terms):
    copy = PluginProcess("chooser", command, PluginSettings(folder, lease_seconds, **terms))
    task = asyncio.create_task(copy.run())
    try:
        yield copy
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def test_it_gets_its_words_as_they_are_and_none_of_the_replicas_secrets(tmp_path, monkeypatch):
    monkeypatch.setenv("DATABASE_PASSWORD", "tulip")
    words = ["$HOME", "a b; echo c", "*"]
    async with running(tmp_path, install(tmp_path), *words) as copy:
        await until(lambda: copy.url)
        (process,) = copies(tmp_path)
        assert json.loads((tmp_path / "words").read_text()) == words
        assert "DATABASE_PASSWORD" not in process.environ()
    assert has_ended(process)


async def test_it_is_started_again_and_leaves_no_child_behind(tmp_path):
    (tmp_path / "wrapper").write_text(f"#!/bin/sh\ntrap '' TERM\n./{install(tmp_path)}\nexit 3\n")
    (tmp_path / "wrapper").chmod(0o755)
    async with running(tmp_path, "wrapper") as copy:
        await until(lambda: copy.url)
        (first,) = copies(tmp_path)
        first.parent().kill()
        await until(lambda: copy.trouble)
        assert copy.trouble == "was ended by signal 9" and copy.url is None
        await until(lambda: copy.url and has_ended(first))
        (second,) = copies(tmp_path)
    await until(lambda: has_ended(second))  # Though it ignores SIGTERM.


async def test_the_pauses_grow_to_a_limit(tmp_path, caplog):
    async with running(tmp_path, "absent", first_pause_seconds=0.01, longest_pause_seconds=0.08) as copy:
        await until(lambda: len(caplog.messages) == 3)
        assert [line.split()[-2] for line in caplog.messages] == ["0.01", "0.02", "0.04"]
        (tmp_path / install(tmp_path)).rename(tmp_path / "absent")
        await until(lambda: copy.url)


async def test_it_ends_when_its_replica_falls_silent(tmp_path):
    async with running(tmp_path, install(tmp_path), lease_seconds=1) as copy:
        await until(lambda: copy.url)
        (process,), deadline = copies(tmp_path), time.monotonic() + 30
        while not has_ended(process):  # The event loop stands still meanwhile.
            assert time.monotonic() < deadline
            time.sleep(0.02)
        await until(lambda: copies(tmp_path))


async def test_one_that_never_listens_is_ended(tmp_path):
    (tmp_path / "deaf").write_text("#!/bin/sh\nexec sleep 60\n")
    (tmp_path / "deaf").chmod(0o755)
    before = set(psutil.Process().children(recursive=True))
    async with running(tmp_path, "deaf", start_seconds=0.3, first_pause_seconds=30) as copy:
        await until(lambda: copy.trouble)
        assert "did not listen on $RINGYARD_PLUGIN_PORT" in copy.trouble
        assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("program", "cause"),
    [
        ("../plugins-too/chooser", "leads out of"),
        ("{outside}/chooser", "leads out of"),
        ("link", "leads out of"),
        ("linked-folder/chooser", "leads out of"),
        ("sh", "is not a file in"),
        (".", "is not a file in"),
        ("notes", "is not executable"),
    ],
)
async def test_nothing_runs_from_outside_the_folder(tmp_path, program, cause):
    folder, outside = tmp_path / "plugins", tmp_path / "plugins-too"
    folder.mkdir(), outside.mkdir()
    (folder / "link").symlink_to(outside / install(outside))
    (folder / "linked-folder").symlink_to(outside)
    (folder / "notes").touch()
    async with running(folder, program.format(outside=outside)) as copy:
        await until(lambda: copy.trouble or copy.url)
        assert cause in copy.trouble


async def test_nothing_runs_without_a_folder():
    async with running(None, "chooser") as copy:
        await until(lambda: copy.trouble)
        assert "without --plugins-dir" in copy.trouble
