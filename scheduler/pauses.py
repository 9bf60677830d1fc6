"""Short stops of a shard's commits, which let a backup or an audit catch up with the journal.

Nothing rests on a pause but progress. Each lapses by itself, so one whose asker has died costs only its length.
"""

import asyncio

from ring.tasks import Signal

PAUSE_SECONDS = 1.0


class Pauses:
    def __init__(self) -> None:
        self._deadlines: dict[str, float] = {}
        self._ended = Signal()

    def __bool__(self) -> bool:
        return bool(self._deadlines)

    def begin(self, id: str) -> None:
        self._deadlines[id] = asyncio.get_running_loop().time() + PAUSE_SECONDS

    def end(self, id: str) -> None:
        self._deadlines.pop(id, None)
        self._ended.fire()

    async def wait(self) -> None:
        """Until the oldest pause ends or lapses."""
        id, deadline = next(iter(self._deadlines.items()))
        while id in self._deadlines and (left := deadline - asyncio.get_running_loop().time()) > 0.001:
            await self._ended.wait(left)
        self._deadlines.pop(id, None)
