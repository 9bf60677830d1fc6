"""Small tools for background work."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable, Coroutine, Iterable
from typing import Any, TypeVar, cast

from ring.errors import Fault, Unavailable, Unreachable

log = logging.getLogger(__name__)

T = TypeVar("T")


class Tasks:
    """Background tasks that are kept alive, logged when they fail, and cancelled together."""

    def __init__(self) -> None:
        self._running: dict[asyncio.Task[None], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.get_running_loop().create_task(work)
        self._running[task] = None
        task.add_done_callback(self._finished)
        return task

    async def cancel(self) -> None:
        running = list(self._running)
        for task in running:
            task.cancel()
        await asyncio.gather(*running, return_exceptions=True)

    def _finished(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, Fault):
            log.error("a background task failed", exc_info=error)


class Signal:
    """Wakes everyone who is waiting at the moment it fires."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        await wait_at_most(self._event, seconds)


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()


async def gather_all(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure is raised only after all have ended.

    One whose outcome is unknown goes first: any other would tell the caller that nothing can still land.
    """
    results = await asyncio.gather(*works, return_exceptions=True)
    if failures := [result for result in results if isinstance(result, BaseException)]:
        in_doubt = (each for each in failures if isinstance(each, Unavailable) and not isinstance(each, Unreachable))
        raise next(in_doubt, failures[0])
    return cast(list[T], results)
