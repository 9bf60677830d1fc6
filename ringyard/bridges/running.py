"""What the bridges' processes share: their log, their back-off, and how they stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from pathlib import Path
from random import Random
from typing import Any

from ring.backoff import Backoff

log = logging.getLogger("ringyard.bridge")

_BACKOFF, _JITTER = Backoff(0.5, 15.0), Random()
_YOUNG_OBJECTS = 20_000  # At Python's default of 700, the collector runs many times in one pass.


class PlatformError(Exception):
    """`status` is 0 if there was no answer."""

    def __init__(self, message: str, status: int = 0, *, code: str = "", retry_after_seconds: float = 0.0) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_after_seconds = status, code, retry_after_seconds


class BridgeFailures:
    """The state of one server, as seen by several activities that may fail and recover apart."""

    def __init__(self, server: str) -> None:
        self._server = server
        self._failing: dict[str, tuple[int, int]] = {}  # By activity: the status, and the failures in a row.

    def failed(self, activity: str, error: Exception) -> float:
        """Return the seconds to wait."""
        status = getattr(error, "status", 0)
        if all(status != known for known, _ in self._failing.values()):
            log.warning("%s; nothing is released, and the bridge keeps trying", error)
        failures = self._failing.get(activity, (0, 0))[1] + 1
        self._failing[activity] = (status, failures)
        return max(_BACKOFF.after(failures, _JITTER), getattr(error, "retry_after_seconds", 0.0))

    def passed(self, activity: str) -> None:
        if self._failing.pop(activity, None) and not self._failing:
            log.info("%s works again", self._server)


def seconds_in(retry_after: str) -> float:
    return min(float(retry_after), 60.0) if retry_after.isdecimal() else 0.0


RELOAD_SECONDS = 600.0
"""How often everything is read anew, which also undoes edits to the bridge's hosts."""


def run_until_stopped(bridge: Coroutine[Any, Any, None]) -> None:
    """All that a bridge must remember is on its platform, so it may stop at any point."""
    import uvloop

    async def main() -> None:
        task = asyncio.create_task(bridge)
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        with suppress(asyncio.CancelledError):
            await task

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", level=logging.ERROR)
    log.setLevel(logging.INFO)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    uvloop.run(main())


async def restart_on_change(
    files: Sequence[Path], start: Callable[[], Coroutine[Any, Any, None]], every_seconds: float = 2.0
) -> None:
    """Run a bridge, and start it anew when one of the files with its credentials has been replaced."""

    def contents() -> list[bytes]:
        try:
            return [file.read_bytes() for file in files]
        except OSError:
            return []

    while True:
        old, bridge = contents(), asyncio.create_task(start())
        try:
            # A file that is missing or empty is still being replaced.
            while not (new := contents()) or not all(new) or new == old:
                if (await asyncio.wait([bridge], timeout=every_seconds))[0]:
                    return bridge.result()
        finally:
            if bridge.cancel():
                await asyncio.wait([bridge])
        log.info("starting again with the replaced credentials")


async def woken(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(max(seconds, 0)):
            await event.wait()
    event.clear()
