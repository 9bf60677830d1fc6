"""What the bridge keeps in Placement: the names of custom traits, which no provider has."""

import secrets
import uuid
from collections.abc import Iterable

from ringyard.bridges.attachment import Memory
from ringyard.bridges.hosts import digest
from ringyard.bridges.openstack.placement import Placement

_CLOUD = "CUSTOM_RINGYARD_CLOUD_"


class Marks:
    def __init__(self, placement: Placement, platform: str) -> None:
        self._placement = placement
        self._prefix = f"CUSTOM_RINGYARD_{digest(platform).upper()}_"

    async def cloud_ids(self, providers: Iterable[str]) -> list[str]:
        """Placement has no id of its own. Copies that start together make the same one, if there is any provider."""
        if not (traits := await self._placement.list_traits(_CLOUD)):
            seed = min(providers, default=secrets.token_hex())
            await self._placement.create_trait(trait := _CLOUD + digest(seed).upper())
            traits = [trait]
        return sorted(trait.removeprefix(_CLOUD).lower() for trait in traits)

    async def recall(self) -> Memory:
        ledger, incarnation, spared = "", "", set()
        for trait in await self._placement.list_traits(self._prefix):
            match trait.removeprefix(self._prefix).lower().split("_"):
                case ["ledger", id, number]:
                    ledger, incarnation = id, number
                case ["spared", consumer]:
                    spared.add(str(uuid.UUID(consumer)))
        return Memory(ledger, incarnation, frozenset(spared))

    async def remember(self, memory: Memory) -> None:
        """The ledger is written last and nothing is deleted before it, so an interruption loses nothing."""
        names = [f"spared_{uuid.UUID(consumer).hex}" for consumer in memory.spared]
        wanted = [self._prefix + name.upper() for name in (*names, f"ledger_{memory.ledger}_{memory.incarnation}")]
        stored = set(await self._placement.list_traits(self._prefix))
        for trait in wanted:
            if trait not in stored:
                await self._placement.create_trait(trait)
        for trait in stored.difference(wanted):
            await self._placement.delete_trait(trait)
