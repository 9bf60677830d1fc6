"""The orphan reaper: a process that kills the command of `ringyard run` if `run` itself dies or hangs.

Its arguments are the request's uid and the pid of `run`. Each line of its input is the time, by `now`, until which the
command may run. At that time, or at the end of the input, it kills all that the command has started.
"""

import contextlib
import math
import os
import select
import signal
import sys
import time

import psutil

from ringyard.agent.supervisor.children import marked, signal_all

MARK = "RINGYARD_REQUEST_UID"
LONGEST_SLEEP_SECONDS = 1.0
"""A timer stands still while the machine is suspended, so `now` is read at least this often."""
_KILL_ROUNDS, _KILL_PAUSE_SECONDS = 100, 0.02


def now() -> float:
    """Seconds on a clock that all processes share, and that counts the time spent suspended, as a lease does."""
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def command_processes(uid: str, runner: psutil.Process, reaper_pid: int) -> list[psutil.Process]:
    """The living processes of a command: those with the request's uid in their environment, or below its runner."""
    found = marked(MARK, uid)
    with contextlib.suppress(psutil.Error):
        found += runner.children(recursive=True)
    return [each for each in dict.fromkeys(found) if each.pid != reaper_pid and _is_alive(each)]


def kill_command(uid: str, runner: psutil.Process, reaper_pid: int) -> bool:
    """Whether none of its processes is left. They may fork meanwhile, so it takes rounds."""
    for _ in range(_KILL_ROUNDS):
        if not (living := command_processes(uid, runner, reaper_pid)):
            return True
        signal_all(living, signal.SIGKILL)
        time.sleep(_KILL_PAUSE_SECONDS)
    return False


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _await_deadline() -> None:
    deadline = math.inf
    while True:
        if select.select([0], [], [], min(max(deadline - now(), 0), LONGEST_SLEEP_SECONDS))[0]:
            if not (lines := os.read(0, 2**16).split()):
                return
            deadline = float(lines[-1])
        elif now() >= deadline:
            return


if __name__ == "__main__":
    parent = psutil.Process(int(sys.argv[2]))
    print(flush=True)  # The command starts only after this.
    _await_deadline()
    kill_command(sys.argv[1], parent, os.getpid())
