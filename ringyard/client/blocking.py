"""The client for code without asyncio: `AsyncClient`, run on an event loop in a thread of its own."""

import weakref
from collections.abc import Sequence
from typing import Self

from ringyard.client.asynchronous import AsyncClient
from ringyard.client.bundles import BundleCalls
from ringyard.client.events import EventCalls
from ringyard.client.jobs import JobCalls
from ringyard.client.ledgers import LedgerCalls
from ringyard.client.moves import MoveCalls
from ringyard.client.policies import PolicyCalls
from ringyard.client.profiles import ProfileCalls
from ringyard.client.queue import QueueCalls
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS
from ringyard.client.threads import LoopThread, blocking, iterating


class Client(QueueCalls, EventCalls, MoveCalls, PolicyCalls, BundleCalls, ProfileCalls, JobCalls, LedgerCalls):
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
    release = blocking(AsyncClient.release)
    get_request = blocking(AsyncClient.get_request)
    list_requests = iterating(AsyncClient.list_requests)
    plan = blocking(AsyncClient.plan)
    explain = blocking(AsyncClient.explain)
    capacity = blocking(AsyncClient.capacity)
    put_hosts = blocking(AsyncClient.put_hosts)
    get_host = blocking(AsyncClient.get_host)
    list_hosts = iterating(AsyncClient.list_hosts)
    delete_host = blocking(AsyncClient.delete_host)
    cordon = blocking(AsyncClient.cordon)
    uncordon = blocking(AsyncClient.uncordon)
    put_pool = blocking(AsyncClient.put_pool)
    get_pool = blocking(AsyncClient.get_pool)
    list_pools = iterating(AsyncClient.list_pools)
    delete_pool = blocking(AsyncClient.delete_pool)
    get_cluster = blocking(AsyncClient.get_cluster)
