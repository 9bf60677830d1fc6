"""A job's folder, and the files in it by which the worker and the job's supervisor talk.

The folder is all that the worker knows of a job, so a worker can restart while its jobs run.
"""

import codecs
import fcntl
import os
import shutil
import signal
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec
from msgspec import Struct, field

from ringyard.inventory.services import Condition, Restrictions
from scheduler.model.jobs import STOP_SECONDS

T = TypeVar("T")

LOG_SEGMENT_BYTES = 32 * 2**20
"""A log is its last two segments, each named for the offset at which it starts."""
_LOG_END_BYTES = 2_000


def _private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


def save(path: Path, value: object) -> None:
    """Whole or not at all, and durably. Only its owner can read it."""
    draft = path.with_name(f"{path.name}.new")
    with open(draft, "wb", opener=_private) as file:
        file.write(msgspec.json.encode(value))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def load(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


class JobFolder:
    """One job's folder. It holds all that the worker knows of the job, so a worker can restart while its jobs run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.ticket, self.plan, self.limits = path / "ticket", path / "plan", path / "limits"
        self.stop, self.reported, self.receipt = path / "stop", path / "reported", path / "receipt"
        self.variables = path / "variables"
        # The supervisor writes these.
        self.started, self.result, self.work = path / "started", path / "result", path / "work"

    def take_lock(self) -> int | None:
        """A descriptor to hand to the supervisor, or None while one lives. The lock ends with its last holder."""
        lock = os.open(self.path / "lock", os.O_CREAT | os.O_RDWR, 0o600)
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(lock)
            return None
        return lock

    def is_supervised(self) -> bool:
        if (lock := self.take_lock()) is not None:
            os.close(lock)
        return lock is None

    def identity(self) -> int | None:
        """It differs for a new folder at this path, for as long as a supervisor keeps the old lock open."""
        try:
            return (self.path / "lock").stat().st_ino
        except FileNotFoundError:
            return None

    def log_bytes(self) -> int:
        return sum(self._segment(start).stat().st_size for start in self._segments())

    def log_end(self) -> str:
        last = self._segments()[-1:]
        end = last[0] + self._segment(last[0]).stat().st_size if last else 0
        return self.read_log(max(end - _LOG_END_BYTES, 0), _LOG_END_BYTES, ended=True)[0]

    def forget_variables(self) -> None:
        """Of a job that has ended. Its folder stays for a day, and its secrets must not."""
        self.plan.unlink(missing_ok=True)
        self.variables.unlink(missing_ok=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def append_log(self, data: bytes) -> None:
        starts = self._segments() or [0]
        with self._open_segment(starts[-1]) as file:
            file.write(data)
            size = file.tell()
        if size >= LOG_SEGMENT_BYTES:
            self._open_segment(starts[-1] + size).close()
            for start in starts[:-1]:
                self._segment(start).unlink()

    def read_log(self, offset: int, most_bytes: int, *, ended: bool) -> tuple[str, int, int]:
        """Text, the offset at which it starts (later than asked if that part is gone), and the offset after it."""
        starts = self._segments() or [0]
        offset = max(offset, starts[0])
        data = b""
        for start in starts:
            if start <= offset + len(data) and len(data) < most_bytes and self._segment(start).exists():
                with self._segment(start).open("rb") as file:
                    file.seek(offset + len(data) - start)
                    data += file.read(most_bytes - len(data))
        text, used = codecs.utf_8_decode(data, "replace", ended and len(data) < most_bytes)  # No character is split.
        return text, offset, offset + used

    def _segments(self) -> list[int]:
        return sorted(int(path.suffix[1:]) for path in self.path.glob("log.*"))

    def _segment(self, start: int) -> Path:
        return self.path / f"log.{start}"

    def _open_segment(self, start: int) -> BinaryIO:
        return open(self._segment(start), "ab", opener=_private)


# What the worker and a job's supervisor tell each other, through the job's folder.

CANNOT_RUN, NOT_FOUND, SIGNALLED = 126, 127, 128
"""Exit statuses, as a shell gives them. A signal's number is added to the last."""
MARK = "RINGYARD_JOB"
"""A variable whose value tells a job's processes from all others."""
UNSEEN = "nobody saw it end: its machine or its supervisor went down, or its folder was lost"


class Limits(Struct, frozen=True):
    cpu: float = 0.0
    memory: int = 0
    """0 is no limit, and so for `cpu`."""
    cpus: tuple[int, ...] = ()
    """The only cores that it may use, if there are any."""
    nodes: tuple[int, ...] = ()


class JobStep(Struct, frozen=True):
    program: str
    arguments: list[str]
    """From the zeroth on."""
    may_fail: bool = False
    expands: bool = False
    """Variables in its arguments are replaced when it starts."""


class Account(Struct, frozen=True):
    """A user that commands run as. The machine need not have an entry for it."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...] = ()
    home: str = ""


class JobPlan(Struct, frozen=True, kw_only=True):
    """What the worker tells a job's supervisor to run, and under which limits."""

    main: JobStep
    environment: dict[str, str]
    folder: str
    environment_files: list[str] = []
    """Read before each step, and laid over `environment`."""
    overrides: dict[str, str] = {}
    """Variables that no file changes."""
    conditions: list[Condition] = []
    host_names: list[str] = []
    """What `ConditionHost` is compared with."""
    checks: list[JobStep] = []
    """If one ends with a status from 1 to 254, the job is skipped."""
    before: list[JobStep] = []
    beside: list[JobStep] = []
    """Run once `main` has started; or, if it `waits`, once that has ended."""
    waits: bool = False
    stop: list[JobStep] = []
    after: list[JobStep] = []
    account: Account | None = None
    """None for the agent's own."""
    restrictions: Restrictions = field(default_factory=Restrictions)
    cgroup: str = ""
    engine: str = ""
    container: str = ""
    service: bool = False
    """It is started again when its machine or its supervisor went down under it."""
    forks: bool = False
    """It runs for as long as anything that `main` left behind."""
    remains: bool = False
    """After a success it counts as running until it is stopped."""
    restart: str = "no"
    restart_seconds: float = 0.0
    start_seconds: float = 0.0
    """The longest that a step of its start may take; 0 is no limit."""
    stop_seconds: float = STOP_SECONDS
    stop_signal: int = signal.SIGTERM.value
    notes: list[str] = []
    """For the start of its log."""


class Sample(Struct, frozen=True, array_like=True):
    at: float
    """Seconds since the start. It describes the time since the sample before."""
    cpu: float
    memory: int


class JobResult(Struct, frozen=True):
    exit_status: int | None
    """None if it never ran, or nobody saw it end."""
    detail: str = ""
    stopped: bool = False
    """The worker asked it to end."""
    samples: list[Sample] = []
