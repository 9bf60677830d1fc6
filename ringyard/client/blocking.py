"""The client for code without asyncio: `AsyncClient`, run on an event loop in a thread of its own."""

import asyncio
import functools
import os
import threading
import weakref
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator, Sequence
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from ringyard.client.asynchronous import AsyncClient
from ringyard.client.core import AsyncCore
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
_ITEMS_PER_HANDOVER = 1_000


def blocking(
    method: Callable[Concatenate[Any, Arguments], Coroutine[Any, Any, Result]],
) -> Callable[Concatenate["Client", Arguments], Result]:
    @functools.wraps(method)
    def call(client: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return client._thread.run(method(client._client, *args, **kwargs))

    return call


def iterating(
    method: Callable[Concatenate[Any, Arguments], AsyncIterator[Result]],
) -> Callable[Concatenate["Client", Arguments], Iterator[Result]]:
    @functools.wraps(method)
    def iterate(client: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        items = method(client._client, *args, **kwargs)
        while some := client._thread.run(_take_some(items)):
            yield from some

    return iterate


def _as_they_come(
    method: Callable[Concatenate[Any, Arguments], AsyncIterator[Result]],
) -> Callable[Concatenate["Client", Arguments], Iterator[Result]]:
    """Like `iterating`, which would hold an item back until many more had come."""

    @functools.wraps(method)
    def iterate(client: "Client", /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        items = method(client._client, *args, **kwargs)

        async def take() -> Result:
            return await anext(items)

        while True:
            yield client._thread.run(take())

    return iterate


async def _take_some(items: AsyncIterator[Result]) -> list[Result]:
    """Crossing between threads costs more than reading an item, so they cross many at a time."""
    some = []
    async for item in items:
        some.append(item)
        if len(some) == _ITEMS_PER_HANDOVER:
            break
    return some


class Client:
    """A blocking client, with the arguments and methods of `AsyncClient`. Threads may share one."""

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._client = AsyncClient(url, token=token, timeout=timeout)
        self._thread = LoopThread(self._client)
        self._stop = weakref.finalize(self, self._thread.stop)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connections and end the client's thread."""
        self._stop()

    submit = blocking(AsyncClient.submit)
    submit_batch = blocking(AsyncClient.submit_batch)
    submit_array = blocking(AsyncClient.submit_array)
    list_array = iterating(AsyncClient.list_array)
    release = blocking(AsyncClient.release)
    get_request = blocking(AsyncClient.get_request)
    list_requests = iterating(AsyncClient.list_requests)
    list_queue = iterating(AsyncClient.list_queue)
    renew = blocking(AsyncClient.renew)
    resize = blocking(AsyncClient.resize)
    update_request = blocking(AsyncClient.update_request)
    fail_request = blocking(AsyncClient.fail_request)
    adopt = blocking(AsyncClient.adopt)
    plan = blocking(AsyncClient.plan)
    explain = blocking(AsyncClient.explain)
    capacity = blocking(AsyncClient.capacity)
    wait = blocking(AsyncClient.wait)
    wait_for_end = blocking(AsyncClient.wait_for_end)
    events = _as_they_come(AsyncClient.events)
    put_hosts = blocking(AsyncClient.put_hosts)
    put_host = blocking(AsyncClient.put_host)
    get_host = blocking(AsyncClient.get_host)
    list_hosts = iterating(AsyncClient.list_hosts)
    delete_host = blocking(AsyncClient.delete_host)
    label_host = blocking(AsyncClient.label_host)
    cordon = blocking(AsyncClient.cordon)
    uncordon = blocking(AsyncClient.uncordon)
    heartbeat = blocking(AsyncClient.heartbeat)
    stop_heartbeats = blocking(AsyncClient.stop_heartbeats)
    put_pool = blocking(AsyncClient.put_pool)
    get_pool = blocking(AsyncClient.get_pool)
    list_pools = iterating(AsyncClient.list_pools)
    delete_pool = blocking(AsyncClient.delete_pool)
    move = blocking(AsyncClient.move)
    confirm_move = blocking(AsyncClient.confirm_move)
    abort_move = blocking(AsyncClient.abort_move)
    drain = blocking(AsyncClient.drain)
    defrag = blocking(AsyncClient.defrag)
    misplaced = blocking(AsyncClient.misplaced)
    read_log = blocking(AsyncClient.read_log)
    pull_jobs = blocking(AsyncClient.pull_jobs)
    report_job = blocking(AsyncClient.report_job)
    recover_job = blocking(AsyncClient.recover_job)
    send_log = blocking(AsyncClient.send_log)
    put_tenant = blocking(AsyncClient.put_tenant)
    get_tenant = blocking(AsyncClient.get_tenant)
    list_tenants = iterating(AsyncClient.list_tenants)
    delete_tenant = blocking(AsyncClient.delete_tenant)
    put_reservation = blocking(AsyncClient.put_reservation)
    get_reservation = blocking(AsyncClient.get_reservation)
    list_reservations = iterating(AsyncClient.list_reservations)
    delete_reservation = blocking(AsyncClient.delete_reservation)
    put_policy = blocking(AsyncClient.put_policy)
    get_policy = blocking(AsyncClient.get_policy)
    list_policies = iterating(AsyncClient.list_policies)
    delete_policy = blocking(AsyncClient.delete_policy)
    report = blocking(AsyncClient.report)
    get_state = blocking(AsyncClient.get_state)
    put_probe = blocking(AsyncClient.put_probe)
    get_probe = blocking(AsyncClient.get_probe)
    list_probes = iterating(AsyncClient.list_probes)
    delete_probe = blocking(AsyncClient.delete_probe)
    apply = blocking(AsyncClient.apply)
    put_profile = blocking(AsyncClient.put_profile)
    get_profile = blocking(AsyncClient.get_profile)
    list_profiles = iterating(AsyncClient.list_profiles)
    delete_profile = blocking(AsyncClient.delete_profile)
    report_usage = blocking(AsyncClient.report_usage)
    get_usage = blocking(AsyncClient.get_usage)
    list_usage = iterating(AsyncClient.list_usage)
    forget_usage = blocking(AsyncClient.forget_usage)
    list_history = iterating(AsyncClient.list_history)
    list_accounts = iterating(AsyncClient.list_accounts)
    get_history_coverage = blocking(AsyncClient.get_history_coverage)
    get_cluster = blocking(AsyncClient.get_cluster)
    get_identity = blocking(AsyncClient.get_identity)
    accept_ledger = blocking(AsyncClient.accept_ledger)
    pin_ledger = blocking(AsyncClient.pin_ledger)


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
