"""Background work: tasks, the supervised loops that are called controllers, and small tools for waiting."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator
from typing import Any, TypeVar

from msgspec import Struct
from tenacity import AsyncRetrying, RetryCallState, retry_if_exception_type, wait_exponential

from ring.errors import Fault, Unavailable, Unreachable
from ring.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

_FIRST_RESTART_SECONDS, _LONGEST_RESTART_SECONDS = 0.1, 5.0
_HEALTHY_SECONDS = 60.0
"""After a run this long, the back-off starts anew."""
_ERROR_CHARS = 300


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


class ControllerStatus(Struct):
    """How one controller has fared since its replica started."""

    restarts: int = 0
    item_failures: int = 0
    """How often one waiter, unit or timer raised, and was passed over."""
    last_error: str = ""
    """The exception's class, then its text."""
    failed_at: float = 0.0

    @property
    def error_class(self) -> str:
        return self.last_error.partition(":")[0]


class Controllers:
    """The supervisor of a replica's background loops. One that raises starts again, and the others never notice.

    A loop answers its waiting callers before it lets an exception out, and keeps no state that a restart would spoil.
    """

    def __init__(self, replica: str, world: World) -> None:
        self.status: defaultdict[str, ControllerStatus] = defaultdict(ControllerStatus)
        self._replica = replica
        self._world = world

    async def supervise(self, name: str, loop: Callable[[], Awaitable[None]]) -> None:
        """Run `loop` until it returns or is cancelled."""
        status, backoff = self.status[name], wait_exponential(_FIRST_RESTART_SECONDS, max=_LONGEST_RESTART_SECONDS)

        def wait(state: RetryCallState) -> float:
            if self._world.now() - began > _HEALTHY_SECONDS:
                state.attempt_number = 1
            return backoff(state)

        def note(state: RetryCallState) -> None:
            error = state.outcome.exception() if state.outcome else None
            assert error
            status.restarts += 1
            self._note(name, f"restarts in {state.upcoming_sleep:g} s", error)

        retry = retry_if_exception_type(Exception)
        async for attempt in AsyncRetrying(sleep=asyncio.sleep, retry=retry, wait=wait, before_sleep=note):
            began = self._world.now()
            with attempt:
                await loop()

    @contextlib.contextmanager
    def isolating(self, name: str, item: str) -> Iterator[None]:
        """Report an unexpected exception in the work on one item, and go on. A `Fault` is left to the caller."""
        try:
            yield
        except Fault:
            raise
        except Exception as error:
            self.item_failed(name, item, error)

    def item_failed(self, name: str, item: str, error: Exception) -> None:
        self.status[name].item_failures += 1
        self._note(name, f"passes over {item}", error)

    def _note(self, name: str, consequence: str, error: BaseException) -> None:
        log.error("%s: the controller %s failed, and %s", self._replica, name, consequence, exc_info=error)
        status = self.status[name]
        status.last_error, status.failed_at = f"{type(error).__name__}: {error}"[:_ERROR_CHARS], self._world.wall_time()


class Signal:
    """Wakes everyone who is waiting at the moment it fires."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def fire(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self, seconds: float) -> None:
        await wait_at_most(self._event, seconds)


def settle(future: asyncio.Future[T], result: T | Exception) -> None:
    """Give a future its result or its failure, unless it has one or was cancelled."""
    if future.done():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)


async def wait_at_most(event: asyncio.Event, seconds: float) -> None:
    if not event.is_set():
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()


async def gather_all(works: Iterable[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure is raised only after all have ended.

    One whose outcome is unknown goes first: any other would tell the caller that nothing can still land.
    """
    tasks = [asyncio.ensure_future(work) for work in works]
    await asyncio.gather(*tasks, return_exceptions=True)
    if failures := [failure for task in tasks if (failure := task.exception())]:  # One that is returned is a result.
        in_doubt = (each for each in failures if isinstance(each, Unavailable) and not isinstance(each, Unreachable))
        raise next(in_doubt, failures[0])
    return [task.result() for task in tasks]
