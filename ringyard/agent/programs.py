"""Bounded calls to other programs, and the log of what fails.

Calls are bounded in time and size. A failure is logged once, and so is its end.
"""

import asyncio
import contextlib
import errno
import logging
import os
import signal
import time
from collections.abc import Iterator, Sequence
from subprocess import DEVNULL, PIPE
from typing import Protocol

from ringyard import RingyardError, Unavailable

SECONDS = 10.0
_SHOWN_CHARS = 200


class SourceFailed(Exception):
    """A program, file or endpoint gave no usable answer."""


class TimedOut(SourceFailed):
    """A program did not end in time."""


class ProgramFailed(SourceFailed):
    """A program ended with a status other than 0."""

    def __init__(self, program: str, status: int, output: str) -> None:
        line = telling_line(output)
        super().__init__(f"{program} ended with status {status}" + (f": {line!r}" if line else ""))
        self.output = output


def telling_line(output: str) -> str:
    """The last line of a failed program's output, but for the pointer to `--help` that Docker ends with."""
    lines = [line.strip() for line in output.splitlines() if line.strip() and "--help'" not in line]
    return lines[-1][:_SHOWN_CHARS] if lines else ""


class _Readable(Protocol):
    async def read(self, count: int, /) -> bytes: ...


def tokenless_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "RINGYARD_TOKEN"}


async def output_of(command: Sequence[str], *, seconds: float = SECONDS, most_bytes: int = 2**22) -> str:
    environment = tokenless_environment()
    try:
        process = await asyncio.create_subprocess_exec(
            *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, env=environment, start_new_session=True
        )
    except OSError as error:
        is_script = error.errno in (errno.ENOENT, errno.ENOEXEC) and os.access(command[0], os.X_OK)
        hint = "; check its #! line, and that its lines do not end in CRLF" if is_script else ""
        raise SourceFailed(f"{command[0]} cannot be run: {error.strerror}{hint}") from None
    assert process.stdout and process.stderr
    finished = False
    try:
        async with asyncio.timeout(seconds):
            streams = (read_at_most(stream, most_bytes, command[0]) for stream in (process.stdout, process.stderr))
            output, complaint = await asyncio.gather(*streams)
            status = await process.wait()
        finished = True
    except TimeoutError:
        raise TimedOut(f"{command[0]} did not end within {seconds:g} s") from None
    finally:
        if not finished:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            process._transport.close()  # type: ignore[attr-defined]  # Unread output would keep its pipes open.
    if status:
        raise ProgramFailed(command[0], status, complaint or output)
    return output


async def read_at_most(stream: _Readable, most_bytes: int, source: str) -> str:
    data = bytearray()
    while chunk := await stream.read(2**16):
        data += chunk
        if len(data) > most_bytes:
            raise SourceFailed(f"{source} gave more than the limit of {most_bytes} bytes")
    return data.decode("utf-8-sig", "replace")


log = logging.getLogger("ringyard.agent")

_CLUSTER = "the cluster"
_QUIET_SECONDS = 60.0  # A script may fail in other words each time.


class FailureLog:
    """A log that says once that something fails, and once that it works again."""

    def __init__(self) -> None:
        self._standing: dict[str, tuple[str, float]] = {}
        """By subject: the cause that was logged, and when."""

    @contextlib.contextmanager
    def outlasting(self, subject: str, *, calls_cluster: bool = True) -> Iterator[None]:
        """A failure inside is logged and goes no further. An outage is one trouble, whoever meets it."""
        try:
            yield
        except Unavailable as error:
            self._begin(_CLUSTER, "", f"{error}; trying on")
        except (RingyardError, SourceFailed, OSError) as error:
            self._begin(subject, str(error), f"{subject}: {error}")
        except Exception as error:  # One loop's fault must not silence the heartbeat, or orphan the jobs.
            self._begin(subject, type(error).__name__, f"{subject}: unexpected {error!r}", error)
        else:
            for each in (subject, _CLUSTER) if calls_cluster else (subject,):
                if self._standing.pop(each, None) is not None:
                    log.info("%s: working again", each)

    def _begin(self, subject: str, cause: str, line: str, error: Exception | None = None) -> None:
        now, known = time.monotonic(), self._standing.get(subject)
        if known is None or (known[0] != cause and now > known[1] + _QUIET_SECONDS):
            self._standing[subject] = cause, now
            log.warning("%s", line, exc_info=error)
