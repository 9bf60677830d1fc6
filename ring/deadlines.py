"""Time limits for calls that seldom reach them. Those that end within a tick of each other share one timer."""

import asyncio
from types import TracebackType

_TICK_SECONDS = 0.1


class Deadline:
    """As `asyncio.timeout`, but entered without `async`."""

    __slots__ = ("_cancelling", "_expired", "_fellows", "_task")

    def __init__(self, task: asyncio.Task[object], fellows: dict["Deadline", None]) -> None:
        self._task, self._cancelling = task, task.cancelling()
        self._fellows = fellows
        self._expired = False

    def __enter__(self) -> None:
        self._fellows[self] = None

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        del self._fellows[self]
        if self._expired and self._task.uncancel() <= self._cancelling and kind is asyncio.CancelledError:
            raise TimeoutError from error

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()


class Deadlines:
    def __init__(self) -> None:
        self._loop: asyncio.AbstractEventLoop | None = None
        self._by_tick: dict[float, dict[Deadline, None]] = {}

    def after(self, seconds: float) -> Deadline:
        """To be entered at once. It runs out up to a tick late."""
        loop = self._loop = self._loop or asyncio.get_running_loop()
        tick = (loop.time() + seconds) // _TICK_SECONDS + 1
        fellows = self._by_tick.get(tick)
        if fellows is None:
            fellows = self._by_tick[tick] = {}
            loop.call_at(tick * _TICK_SECONDS, self._expire, tick)
        task = asyncio.current_task(loop)
        assert task
        return Deadline(task, fellows)

    def _expire(self, tick: float) -> None:
        for deadline in self._by_tick.pop(tick):
            deadline.expire()
