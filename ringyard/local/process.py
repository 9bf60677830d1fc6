"""Local server processes: their ports, their logs and their end."""

import errno
import os
import random
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ringyard.local.errors import LaunchFailed

_PARENT_DEATH = Path(__file__).with_name("parent_death.py")
_POLL_SECONDS = 0.03
_LOG_TAIL_BYTES = 8192

# Linux sends the parent-death signal when the *thread* that forked a child ends, so one lasting thread forks them all.
_forking_thread = ThreadPoolExecutor(1, thread_name_prefix="fork")


class Process:
    """A child process that logs to a file, can be started again, and never outlives this one."""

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
                [sys.executable, "-I", "-S", str(_PARENT_DEATH), str(os.getpid()), *self._command],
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


class Launcher(ABC):
    """Entering it starts its servers and waits for them. Leaving it, or failing to enter, stops them all."""

    def __enter__(self) -> Self:
        try:
            self._launch()
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def _launch(self) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


LOOPBACK = "127.0.0.1"
_CANDIDATES = range(12_000, 32_000)
_ATTEMPTS = 200


def require_free(port: int) -> None:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # As servers do, to pass closed connections.
        try:
            listener.bind((LOOPBACK, port))
        except OSError as error:
            cause = "is already in use" if error.errno == errno.EADDRINUSE else f"cannot be used ({error.strerror})"
            raise LaunchFailed(f"port {port} on {LOOPBACK} {cause}; choose another with --port") from None


class PortClaims:
    """Loopback ports that stay free until their server binds them, and again while it restarts.

    Asking the kernel for a free port is a race: it may give the same one to an outgoing connection or to another
    caller. So ports come from below the kernel's own range, and each is claimed by binding the UDP port of the same
    number. Other launchers see that claim, and it ends with this process.
    """

    def __init__(self) -> None:
        self._claims: list[socket.socket] = []
        self._random = random.SystemRandom()  # Two runs with one seed must not pick the same ports.

    def claim(self, count: int = 1) -> int:
        """Claim `count` consecutive ports, and return the first."""
        for _ in range(_ATTEMPTS):
            first = self._random.choice(_CANDIDATES)
            if all(self._try_claim(port) for port in range(first, first + count)):
                return first
        raise LaunchFailed(f"found no free port on {LOOPBACK} between {_CANDIDATES.start} and {_CANDIDATES.stop}")

    def close(self) -> None:
        while self._claims:
            self._claims.pop().close()

    def _try_claim(self, port: int) -> bool:
        claim = socket.socket(type=socket.SOCK_DGRAM)
        try:
            claim.bind((LOOPBACK, port))
            require_free(port)
        except (OSError, LaunchFailed):
            claim.close()
            return False
        self._claims.append(claim)
        return True
