import signal
import sys
import threading

import psutil
import pytest

from ringyard.local.errors import LaunchFailed
from ringyard.local.process import Process, stop_all, wait_until
from tests.support.processes import has_ended
from tests.support.waiting import eventually

IDLE = "import time; print('idle', flush=True); time.sleep(60)"


@pytest.fixture
def python(tmp_path):
    made = []

    def make(source: str) -> Process:
        made.append(Process("child", [sys.executable, "-c", source], tmp_path / f"{len(made)}.log"))
        return made[-1]

    yield make
    for process in made:
        process.kill()


def start_and_await_idle(process: Process) -> None:
    process.start()
    eventually(lambda: "idle" in process.log_tail())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ties a child's life to its parent's")
def test_even_a_paused_child_dies_when_its_parent_is_killed(python, tmp_path):
    parent = python(f"""
import pathlib, sys, time
from ringyard.local.process import Process
child = Process("child", [sys.executable, "-c", {IDLE!r}], pathlib.Path({str(tmp_path / "child.log")!r}))
child.start()
while "idle" not in child.log_tail():
    time.sleep(0.01)
child.pause()
{IDLE}
""")
    start_and_await_idle(parent)
    (child,) = psutil.Process(parent.pid).children()

    parent.kill()

    assert eventually(lambda: has_ended(child))


def test_a_child_outlives_the_thread_that_started_it(python):
    child = python(IDLE)
    starter = threading.Thread(target=start_and_await_idle, args=[child])
    starter.start()
    starter.join()
    assert not child.wait(0.2)


def test_stopping_wakes_a_paused_child_and_kills_a_deaf_one(python):
    paused, deaf = python(IDLE), python(f"import signal; signal.signal(signal.SIGTERM, signal.SIG_IGN); {IDLE}")
    start_and_await_idle(paused)
    start_and_await_idle(deaf)
    paused.pause()

    stop_all([paused, deaf], grace_seconds=0.3)

    assert (paused.exit_status, deaf.exit_status) == (-signal.SIGTERM, -signal.SIGKILL)


def test_waiting_for_a_child_that_failed_reports_its_last_words(python):
    child = python("import sys; print('starting', flush=True); sys.exit('the disk is full')")
    child.start()
    with pytest.raises(LaunchFailed, match="child exited with status 1: the disk is full"):
        wait_until(lambda: False, "it to serve", [child], seconds=30)
