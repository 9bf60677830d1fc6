"""A job's folder, which is all that the worker knows of it. So a worker can restart while its jobs run."""

import codecs
import fcntl
import os
import shutil
from pathlib import Path
from typing import BinaryIO, TypeVar

import msgspec

T = TypeVar("T")

LOG_SEGMENT_BYTES = 32 * 2**20
"""A log is its last two segments, each named for the offset at which it starts."""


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
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ticket, self.plan, self.limits = path / "ticket", path / "plan", path / "limits"
        self.stop, self.reported, self.receipt = path / "stop", path / "reported", path / "receipt"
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
