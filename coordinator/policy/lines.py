"""The line before one plug-in, which bounds what a slow one can tie up in this replica."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from scheduler.policy import limits

_STALL_SECONDS = 1.0


class Overrun(Exception):
    """The text completes "the plug-in NAME ..."."""


class Line:
    def __init__(self, most_calls: int) -> None:
        self._places = asyncio.Semaphore(most_calls)
        self._now = asyncio.get_running_loop().time
        self._moved_at = self._now()
        self._waiting = 0

    @asynccontextmanager
    async def turn(self, seconds: float | None) -> AsyncIterator[None]:
        """Around one call. Raises `TimeoutError` or `Overrun`.

        Its `seconds` start anew whenever the line moves, so a burst does not make a sound plug-in seem late.
        """
        joined = self._now()
        if seconds is None:
            await self._places.acquire()
        else:
            await self._wait(joined, seconds)
        try:
            async with asyncio.timeout_at(None if seconds is None else max(joined, self._moved_at) + seconds):
                yield
            self._moved_at = self._now()
        finally:
            self._places.release()

    async def _wait(self, joined: float, seconds: float) -> None:
        if self._waiting >= limits.PLUGIN_CALLS_BEHIND_STALL and joined > self._moved_at + _STALL_SECONDS:
            raise Overrun(f"has stopped answering, and {self._waiting} calls are waiting for it already")
        give_up_at = joined + limits.PLUGIN_LINE_SECONDS
        self._waiting += 1
        try:
            while True:
                moved_at = self._moved_at
                late_at = max(joined, moved_at) + seconds
                try:
                    async with asyncio.timeout_at(min(late_at, give_up_at)):
                        await self._places.acquire()
                    return
                except TimeoutError:
                    if give_up_at <= late_at:
                        raise Overrun(f"is more than {limits.PLUGIN_LINE_SECONDS:g}s behind with its calls") from None
                    if self._moved_at == moved_at:
                        raise
        finally:
            self._waiting -= 1
