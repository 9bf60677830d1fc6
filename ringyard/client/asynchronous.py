"""The client for asyncio. Its calls are the only implementation; `blocking.Client` runs these same methods."""

from collections.abc import Sequence

from ringyard.api import cluster as cluster_api
from ringyard.api.cluster import Cluster, LedgerIdentity
from ringyard.client.config import ConfigCalls
from ringyard.client.history import HistoryCalls
from ringyard.client.hosts import HostCalls
from ringyard.client.requests import RequestCalls
from ringyard.client.reservations import ReservationCalls
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS, read_settings
from ringyard.client.transport import Transport


class AsyncClient(RequestCalls, HostCalls, ConfigCalls, HistoryCalls, ReservationCalls):
    """A client for asyncio. Use it in `async with`, or call `close`.

    `url` is one URL, several joined by commas, or a list; it defaults to RINGYARD_URL, then to the address of
    `ringyard up`. `token` defaults to RINGYARD_TOKEN. A call is repeated, on the URLs in turn, for at most
    `timeout` seconds; then it raises `Unavailable`.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._transport = Transport(read_settings(url, token, timeout))

    async def get_cluster(self) -> Cluster:
        """The live replicas and the coordinator."""
        return await self._fetch(cluster_api.GET_CLUSTER)

    async def get_identity(self, host: str | None = None, /) -> LedgerIdentity:
        """An agent's token names its `host`, which need not exist."""
        if host:
            return await self._fetch(cluster_api.GET_IDENTITY_AS_HOST, host)
        return await self._fetch(cluster_api.GET_IDENTITY)

    async def accept_ledger(self, earlier: str, /) -> LedgerIdentity:
        """Let the workers and bridges of another ledger work under this one. They then stop the work that it lacks."""
        return await self._change(cluster_api.ACCEPT_LEDGER, earlier)

    async def pin_ledger(self, identity: LedgerIdentity, /) -> None:
        """From now on, calls fail with `other_ledger` once the ledger has another incarnation."""
        self._transport.incarnation = identity.incarnation
