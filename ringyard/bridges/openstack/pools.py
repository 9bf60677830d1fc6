"""Keep the sharing providers in Ringyard as pools."""

from collections.abc import Mapping

from ringyard import ApiError, AsyncClient
from ringyard.bridges.hosts import Description, is_on, spelled


class PoolMirror:
    def __init__(self, client: AsyncClient, platform: str) -> None:
        self._client, self._platform = client, platform
        self._stored: dict[str, Description | None] = {}

    async def load(self) -> None:
        self._stored = {pool.name: None async for pool in self._client.list_pools() if is_on(pool.name, self._platform)}

    async def write(self, pools: Mapping[str, Description]) -> None:
        for name, pool in pools.items():
            if self._stored.get(name) != pool:
                await self._client.put_pool(name, {"resources": spelled(pool.resources), "where": pool.labels})
                self._stored[name] = pool
        for name in sorted(self._stored.keys() - pools.keys()):
            try:
                await self._client.delete_pool(name)
            except ApiError as error:
                if error.code == "in_use":  # No host carries its label any more, so it gets nothing new.
                    continue
                if error.code != "not_found":
                    raise
            del self._stored[name]
