"""A child process that logs to a file, can be started again, and never outlives this one."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ringyard.local.errors import LaunchFailed

_TETHER = Path(__file__).with_name("tether.py")
_POLL_SECONDS = 0.03
_LOG_TAIL_BYTES = 8192

# Linux kills a tethered child when the *thread* that forked it ends, so one lasting thread forks them all.
_forking_thread = ThreadPoolExecutor(1, thread_name_prefix="fork")


class Process:
    def __init__(
        self, name: str, command: Sequence[str], log_path: Path, environment: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log_path = log_path
        self.paused = False
        self._command = command
        self._environment = environment
        self._child: subprocess.Popen[bytes] | None = None

    @property
    def pid(self) -> int:
        return self._started().pid

    @property
    def running(self) -> bool:
        return self._child is not None and self._child.poll() is None

    @property
    def exit_status(self) -> int | None:
        """None until it has ended; minus the signal's number if a signal ended it."""
        return None if self._child is None else self._child.poll()

    def start(self) -> None:
        if self.running:
            raise LaunchFailed(f"{self.name} is already running")
        self.paused = False
        _forking_thread.submit(self._fork).result()

    def pause(self) -> None:
        self._started().send_signal(signal.SIGSTOP)
        self.paused = True

    def resume(self) -> None:
        self._started().send_signal(signal.SIGCONT)
        self.paused = False

    def ask_to_stop(self) -> None:
        if self.running:
            self._started().terminate()
            self.resume()  # A paused process would not see the signal.

    def wait(self, seconds: float) -> bool:
        """Return whether it ended in time."""
        try:
            if self._child is not None:
                self._child.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True

    def kill(self) -> None:
        if self._child is not None:
            self._child.kill()
            self._child.wait()
        self.paused = False

    def log_tail(self) -> str:
        with self.log_path.open("rb") as log:
            log.seek(max(0, self.log_path.stat().st_size - _LOG_TAIL_BYTES))
            return log.read().decode(errors="replace")

    def describe_exit(self) -> str:
        status = self.exit_status or 0
        if status < 0:
            return f"{self.name} was ended by signal {-status}"
        last_line = self.log_tail().strip().rpartition("\n")[2]
        return f"{self.name} exited with status {status}: {last_line} (see {self.log_path})"

    def _fork(self) -> None:
        self.log_path.parent.mkdir(parents=True, exist_ok=True)
        with self.log_path.open("ab") as log:
            self._child = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_TETHER), str(os.getpid()), *self._command],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self._environment,
                start_new_session=True,  # Ctrl-C reaches only the parent, which stops its children in order.
            )

    def _started(self) -> subprocess.Popen[bytes]:
        if self._child is None:
            raise LaunchFailed(f"{self.name} was never started")
        return self._child


def stop_all(processes: Iterable[Process], grace_seconds: float = 15.0) -> None:
    """Send SIGTERM to all at once, and kill those that outlast the grace."""
    stopping = list(processes)
    deadline = time.monotonic() + grace_seconds
    for process in stopping:
        process.ask_to_stop()
    for process in stopping:
        if not process.wait(max(0.0, deadline - time.monotonic())):
            process.kill()


def wait_until(reached: Callable[[], bool], goal: str, needed: Sequence[Process], seconds: float) -> None:
    """Poll until `reached`, giving up at once if a process that it depends on has ended."""
    deadline = time.monotonic() + seconds
    while not reached():
        for process in needed:
            if not process.running:
                raise LaunchFailed(process.describe_exit())
        if time.monotonic() > deadline:
            logs = ", ".join(str(process.log_path) for process in needed)
            raise LaunchFailed(f"waited {seconds:g} s in vain for {goal} (see {logs})")
        time.sleep(_POLL_SECONDS)
