"""A bridge's tie to one ledger. It is kept on the platform, so that it outlasts both the bridge and the ledger."""

from collections.abc import Callable, Iterable
from typing import Protocol

from msgspec import Struct

from ringyard import AsyncClient
from ringyard.bridges.running import log


class Memory(Struct, frozen=True):
    ledger: str = ""
    incarnation: str = ""
    spared: frozenset[str] = frozenset()
    """Pods or consumers that a new incarnation lacked. It may be an older copy of the ledger, so they stay."""


class Storage(Protocol):
    async def recall(self) -> Memory: ...

    async def remember(self, memory: Memory) -> None: ...


class Attachment:
    def __init__(self, client: AsyncClient, storage: Storage) -> None:
        self._client, self._storage = client, storage
        self._memory = Memory()
        self._ledger = self._incarnation = ""

    @property
    def spared(self) -> frozenset[str]:
        return self._memory.spared

    async def join(self) -> None:
        """Pin all calls to the cluster's ledger. Raises, and leaves them failing, if that is not this bridge's."""
        identity = await self._client.get_identity()
        self._memory = await self._storage.recall()
        identity.require_successor_of(self._memory.ledger)
        self._ledger, self._incarnation = identity.ledger, identity.incarnation
        await self._client.pin_ledger(identity)

    async def settle(self, work: Iterable[str], is_unbooked: Callable[[str], bool]) -> None:
        """To be called before anything is done about `work`, with the ledger read."""
        old = self._memory
        restored = old.ledger == self._ledger and old.incarnation != self._incarnation
        candidates = work if restored else old.spared if old.ledger == self._ledger else ()
        new = Memory(self._ledger, self._incarnation, frozenset(filter(is_unbooked, candidates)))
        if new != old:
            await self._storage.remember(new)
            self._memory = new
        if restored and new.spared:
            log.warning("the restored ledger lacks these, which stay and count as others': %s", sorted(new.spared))
