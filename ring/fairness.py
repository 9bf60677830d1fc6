"""Fair sharing of a limit among tenants, with no setting. `Holdings` refuses at the limit, and `FairSlots` waits.

Below the limit, anyone may take more. What a tenant has taken is never taken away, so at the limit a tenant with less
than an equal share may borrow beyond it, while the others get no more. It may hold no more than is left to borrow,
which keeps some for the next newcomer, and keeps the total within twice the limit.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

CEILING_FACTOR = 2


class Holdings:
    """What each tenant holds of something that is limited."""

    __slots__ = ("_held", "total")

    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self.total = 0

    def of(self, tenant: str) -> int:
        return self._held.get(tenant, 0)

    def admits(self, tenant: str, limit: int) -> bool:
        if self.total < limit:
            return True
        held = self.of(tenant)
        return held * len(self._held) < limit and held < CEILING_FACTOR * limit - self.total

    def add(self, tenant: str, amount: int) -> None:
        """A negative amount gives back."""
        self.total += amount
        if held := self._held.pop(tenant, 0) + amount:
            self._held[tenant] = held

    def clear(self) -> None:
        self._held.clear()
        self.total = 0


class FairSlots:
    """A semaphore whose next slot goes to the waiting tenant that holds the fewest. Equals take turns."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._shares = Holdings()
        self._waiting: dict[str, dict[asyncio.Future[None], int]] = {}
        """Claims and their weights, by tenant, in the order of their turns."""

    def is_free_for(self, tenant: str) -> bool:
        return self._shares.admits(tenant, self._limit)

    @contextmanager
    def claim(self, tenant: str, weight: int = 1) -> Iterator[asyncio.Future[None]]:
        """A place in line. The future is done once the slot is the caller's, which it is until the block ends."""
        granted: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(tenant, {})[granted] = weight
        self._grant()
        try:
            yield granted
        finally:
            if granted in (own := self._waiting.get(tenant, {})):
                del own[granted]
                if not own:
                    del self._waiting[tenant]
            else:
                self._shares.add(tenant, -weight)
                self._grant()

    @asynccontextmanager
    async def take(self, tenant: str, seconds: float, weight: int = 1) -> AsyncIterator[bool]:
        """`claim`, and wait. False if the turn did not come in that time."""
        with self.claim(tenant, weight) as granted:
            if not granted.done():
                await asyncio.wait([granted], timeout=seconds)
            yield granted.done()

    def _grant(self) -> None:
        while self._waiting and self.is_free_for(tenant := min(self._waiting, key=self._shares.of)):
            own = self._waiting.pop(tenant)
            granted = next(iter(own))
            self._shares.add(tenant, own.pop(granted))
            if own:
                self._waiting[tenant] = own
            if not granted.cancelled():  # Its block is about to end, and gives the slot back.
                granted.set_result(None)
