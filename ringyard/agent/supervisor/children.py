"""Start, follow and end every process of a job. The supervisor has one thread, so it may run code before an exec."""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable, Collection, Mapping
from typing import IO

import psutil

from ringyard.agent.job_folder import JobStep

_PR_SET_CHILD_SUBREAPER = 36
_PIPE_READS = 64


class Children:
    """The processes of one job."""

    def __init__(self, write_log: Callable[[bytes], None]) -> None:
        self._write_log = write_log
        self._started: dict[int, subprocess.Popen[bytes]] = {}
        self._output, self._input = os.pipe()
        self._alarm, bell = os.pipe()
        for descriptor in (self._output, self._alarm, bell):
            os.set_blocking(descriptor, False)
        signal.set_wakeup_fd(bell, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        if sys.platform == "linux":  # A daemon that leaves its parent then stays below this process.
            ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)

    def start(
        self,
        step: JobStep,
        environment: Mapping[str, str],
        folder: str,
        prepare: Callable[[], None] | None = None,
        output: IO[bytes] | int | None = None,
    ) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(
            step.arguments,
            executable=step.program,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=self._input if output is None else output,
            stderr=subprocess.STDOUT,
            process_group=0,  # So that a script's `kill 0` does not reach the supervisor.
            preexec_fn=prepare,
        )
        self._started[process.pid] = process
        return process

    def wait(self, seconds: float) -> None:
        """Until there is output, a signal or an exit. Output goes to the log, and exits to `returncode`."""
        select.select([self._output, self._alarm], [], [], seconds)
        with contextlib.suppress(BlockingIOError):
            os.read(self._alarm, 1024)
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if process := self._started.pop(ended[0], None):
                    process.returncode = os.waitstatus_to_exitcode(ended[1])
        chunks = []
        with contextlib.suppress(BlockingIOError):
            for _ in range(_PIPE_READS):
                chunks.append(os.read(self._output, 2**16))
        if chunks:
            self._write_log(b"".join(chunks))

    def living(self) -> list[psutil.Process]:
        return psutil.Process().children(recursive=True)

    def started(self) -> list[psutil.Process]:
        """Those of `living` that `start` has started, without their descendants."""
        return [psutil.Process(pid) for pid in self._started]

    def send(self, number: int) -> None:
        signal_all(self.living(), number)


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


def marked(name: str, value: str, also: Collection[int] = ()) -> list[psutil.Process]:
    """The other processes that were started with this variable or are in `also`, and all below. Parents first."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.pid in also or (process.pid != os.getpid() and process.environ().get(name) == value):
                found.append((len(process.parents()), process))
    return _with_descendants([process for _, process in sorted(found, key=lambda each: each[0])])


def _with_descendants(processes: list[psutil.Process]) -> list[psutil.Process]:
    """Among them are those that have cleared their environment."""
    family = list(processes)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            family += process.children(recursive=True)
    return list(dict.fromkeys(family))
