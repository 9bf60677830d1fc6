"""Keep a copy of Placement's providers by polling, since it has nothing to watch.

A provider's generation shows most changes, but not a deleted or moved allocation. So each poll also reads the
allocations of the providers that have gone unread the longest.
"""

from collections.abc import Awaitable, Callable, Iterable

from ringyard.bridges.following import for_each
from ringyard.bridges.openstack.placement import Placement
from ringyard.bridges.openstack.providers import Provider
from ringyard.bridges.trouble import PlatformError

CALLS_AT_ONCE = 4
_IN_TURN = 50
_NOT_FOUND = 404
_LISTED = ("generation", "name", "root_provider_uuid")


class Survey:
    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self.providers: dict[str, Provider] = {}
        """The one read longest ago comes first."""

    async def poll(self, everything: bool = False) -> None:
        listed = {provider.uuid: provider for provider in await self._placement.list_providers()}
        self.providers = {uuid: provider for uuid, provider in self.providers.items() if uuid in listed}
        changed = {uuid: each for uuid, each in listed.items() if everything or self._differs(each)}
        in_turn = [uuid for uuid in self.providers if uuid not in changed][:_IN_TURN]
        await self._update(self._placement.with_details, changed.values())
        await self.read_allocations(in_turn)

    async def read_allocations(self, uuids: Iterable[str]) -> None:
        providers = [self.providers[uuid] for uuid in set(uuids) if uuid in self.providers]
        await self._update(self._placement.with_allocations, providers)

    def _differs(self, listed: Provider) -> bool:
        known = self.providers.get(listed.uuid)
        return not known or any(getattr(known, each) != getattr(listed, each) for each in _LISTED)

    async def _update(self, read: Callable[[Provider], Awaitable[Provider]], providers: Iterable[Provider]) -> None:
        async def update(provider: Provider) -> None:
            try:
                fresh = await read(provider)
            except PlatformError as error:
                if error.status != _NOT_FOUND or not error.code:  # Without a code, it is not Placement that answered.
                    raise
                self.providers.pop(provider.uuid, None)
            else:
                self.providers.pop(provider.uuid, None)
                self.providers[provider.uuid] = fresh

        await for_each(update, providers, CALLS_AT_ONCE)
