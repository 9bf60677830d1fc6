"""Turn the asynchronous client's calls into blocking ones, by an event loop in a thread of its own."""

import asyncio
import functools
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, TypeVar

from ringyard.client.core import AsyncCore

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_ITEMS_PER_HANDOVER = 1_000


def blocking(
    method: Callable[Concatenate[Any, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["BlockingCore", Arguments], Result]:
    @functools.wraps(method)
    def call(client: "BlockingCore", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return client._thread.run(method(client._client, *args, **kwargs))

    return call


def iterating(
    method: Callable[Concatenate[Any, Arguments], AsyncIterator[Result]],
) -> Callable[Concatenate["BlockingCore", Arguments], Iterator[Result]]:
    @functools.wraps(method)
    def iterate(client: "BlockingCore", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        items = method(client._client, *args, **kwargs)
        while some := client._thread.run(_take_some(items)):
            yield from some

    return iterate


async def _take_some(items: AsyncIterator[Result]) -> list[Result]:
    """Crossing between threads costs more than reading an item, so they cross many at a time."""
    some = []
    async for item in items:
        some.append(item)
        if len(some) == _ITEMS_PER_HANDOVER:
            break
    return some


class BlockingCore:
    _client: AsyncCore
    _thread: "LoopThread"


class LoopThread:
    """A separate thread lets the client work where a loop is already running, as in a notebook."""

    def __init__(self, client: AsyncCore) -> None:
        self._client = client
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._stopped = False
        self._lock = threading.Lock()
        self._process_id = os.getpid()
        self._thread = threading.Thread(target=self._serve, name="ringyard-client", daemon=True)
        self._thread.start()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        if self._forked() or threading.current_thread() is self._thread:
            work.close()
            raise RuntimeError("a Client cannot be used after a fork, or from its own callback; make another")
        with self._lock:
            if self._stopped:
                work.close()
                raise RuntimeError("this Client is closed")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C, the call must not go on repeating itself.

    def stop(self) -> None:
        if self._forked():
            return
        with self._lock:
            self._stopped = True
            self._loop.call_soon_threadsafe(self._stopping.set)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _forked(self) -> bool:
        return os.getpid() != self._process_id

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._close_when_stopped())

    async def _close_when_stopped(self) -> None:
        await self._stopping.wait()
        calls = asyncio.all_tasks() - {asyncio.current_task()}
        for call in calls:
            call.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        await self._client.close()
