"""An event loop whose clock jumps to the next timer, and whose tasks belong to processes that can be stopped.

It has no sockets and no threads, so the order of its callbacks depends on nothing but the code that it runs.
"""

import asyncio
import contextlib
import heapq
import itertools
import signal
import traceback
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextvars import Context, ContextVar, copy_context
from functools import partial
from types import FrameType
from typing import Any, TypeVar, TypeVarTuple

from msgspec import Struct

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

_PROCESS: ContextVar["VirtualProcess"] = ContextVar("process")
_TURNS_WITHOUT_TIME = 200_000
_CPU_SECONDS_WITHOUT_TIME = 30.0  # For code that never returns to the loop, and so takes no turns.


class LoopStuck(Exception):
    """The clock cannot advance: either nothing is left to happen, or something spins without waiting."""


class VirtualProcess:
    """A group of tasks and callbacks. Whatever they start belongs to it too."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alive = True
        self.paused = False
        self.tasks: dict[asyncio.Task[Any], None] = {}
        self.overdue: list[_Callback] = []
        self.on_change: list[Callable[[], None]] = []
        """Called after a pause, a wake or the kill."""
        self.context = Context()
        self.context.run(_PROCESS.set, self)

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        return asyncio.get_running_loop().create_task(work, context=self.context.copy())

    def after(self, seconds: float, callback: Callable[..., object], *args: object) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(seconds, callback, *args, context=self.context)

    def pause(self) -> None:
        self.paused = True
        self._changed()

    def wake(self) -> None:
        self.paused = False
        loop = asyncio.get_running_loop()
        assert isinstance(loop, VirtualLoop)
        loop.ready += self.overdue
        self.overdue.clear()
        self._changed()

    def kill(self) -> None:
        """Its tasks unwind only to be freed: the store and the network take nothing from a dead process."""
        self.alive = False
        self.wake()
        for task in list(self.tasks):
            task.cancel()

    def _changed(self) -> None:
        for notify in self.on_change:
            notify()


class _Callback(Struct):
    function: Callable[..., object] | None
    args: tuple[object, ...]
    context: Context

    def cancel(self) -> None:
        self.function = None


class VirtualLoop(asyncio.BaseEventLoop):
    """An asyncio event loop on virtual time."""

    def __init__(self) -> None:
        super().__init__()
        self.ready: deque[_Callback] = deque()
        self.now = 0.0
        self._timers: list[tuple[float, int, _Callback]] = []
        self._order = itertools.count()
        self._processes: dict[VirtualProcess, None] = {}
        # These are called for every future, and need no frame of Python.
        self.get_debug = bool  # type: ignore[method-assign]
        self.create_future = partial(asyncio.Future, loop=self)  # type: ignore[method-assign]

    def time(self) -> float:
        return self.now

    def call_soon(self, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None) -> Any:
        handle = _Callback(callback, args, copy_context() if context is None else context)
        self.ready.append(handle)
        return handle

    def call_at(
        self, when: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> Any:
        handle = _Callback(callback, args, copy_context() if context is None else context)
        heapq.heappush(self._timers, (when, next(self._order), handle))
        return handle

    def call_later(
        self, delay: float, callback: Callable[[*Ts], object], *args: *Ts, context: Context | None = None
    ) -> Any:
        handle = _Callback(callback, args, copy_context() if context is None else context)
        heapq.heappush(self._timers, (self.now + delay, next(self._order), handle))
        return handle

    def create_task(self, coro: Any, *, context: Context | None = None, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(coro, loop=self, context=context, **options)
        process = _PROCESS.get() if context is None else context[_PROCESS]
        self._processes[process] = process.tasks[task] = None
        task.add_done_callback(process.tasks.pop)
        if not process.alive:
            task.cancel()
        return task

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Run `main` to its end, and then kill every process. It sets a signal handler, so it needs the main thread."""
        outer = asyncio._get_running_loop()
        asyncio._set_running_loop(self)
        try:
            task = VirtualProcess("main").start(main)
            with self._watched(task):
                self._run_until(task.done)
            return task.result()
        finally:
            try:
                self._kill_all()
            finally:
                asyncio._set_running_loop(outer)
                self.close()

    @staticmethod
    @contextlib.contextmanager
    def unwatched() -> Iterator[None]:
        """Let work that has a bound of its own keep the processor while the clock stands still."""
        left = signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, *left)

    @contextlib.contextmanager
    def _watched(self, main: asyncio.Task[Any]) -> Iterator[None]:
        """End the run if the processor stays busy while the clock stands still."""
        seen, spinning = None, ""

        def look(_signal: int, frame: FrameType | None) -> None:
            nonlocal seen, spinning
            if seen == self.now:
                spinning = f"{''.join(traceback.format_stack(frame))}at {self.now:.3f} s a task spins"
                main.cancel()
                raise asyncio.CancelledError  # A controller would catch an error, and go on.
            seen = self.now

        before = signal.signal(signal.SIGVTALRM, look)
        signal.setitimer(signal.ITIMER_VIRTUAL, _CPU_SECONDS_WITHOUT_TIME, _CPU_SECONDS_WITHOUT_TIME)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)
            if spinning:
                raise LoopStuck(spinning)

    def _kill_all(self) -> None:
        self.set_exception_handler(lambda _loop, _details: None)
        while survivors := [process for process in self._processes if process.tasks]:
            for process in survivors:
                process.kill()
            self._run_until(lambda: not self.ready)
        self._timers.clear()

    def _run_until(self, done: Callable[[], bool]) -> None:
        ready, timers, turns = self.ready, self._timers, 0
        while not done():
            if not ready:
                if not timers:
                    raise LoopStuck(f"at {self.now:.3f} s every task waits, and no timer is set")
                when, _, handle = heapq.heappop(timers)
                if handle.function is None:
                    continue
                if when > self.now:
                    self.now, turns = when, 0
                ready.append(handle)
            while ready:
                handle = ready.popleft()
                if handle.function is None:
                    continue
                process = handle.context.get(_PROCESS)
                if process is not None and process.paused:
                    process.overdue.append(handle)
                    continue
                handle.context.run(handle.function, *handle.args)
                turns += 1
                if turns > _TURNS_WITHOUT_TIME:
                    raise LoopStuck(
                        f"at {self.now:.3f} s {process.name if process else 'a task'} spins without waiting"
                    )
