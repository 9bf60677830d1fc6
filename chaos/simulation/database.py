"""The history's database in a simulation: SQLite in memory, behind a connection that is slow and fails."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import Any

from coordinator.history.messages import DatabaseFailed
from coordinator.history.service import HistorySettings

_FAILURE_CHANCE = 0.1
_LONGEST_DELAY_SECONDS = 0.4


class SimulatedDatabase:
    """A call may fail before it arrives, or after it has been committed."""

    def __init__(self, random: Random) -> None:
        from coordinator.history.database import HistoryDatabase  # SQLAlchemy takes a while to load.

        self.settings = HistorySettings(HistoryDatabase.in_memory(), offload=self._call)
        self.calls_in_outages = 0
        self._random = random
        self._down_until = 0.0
        self._hangs = False

    def go_down(self, seconds: float, *, hangs: bool) -> None:
        """For so long, calls fail at once. If it `hangs`, they wait for the end instead, and then go on."""
        self._down_until = max(self._down_until, asyncio.get_running_loop().time() + seconds)
        self._hangs = hangs

    async def _call(self, work: Callable[[], Any]) -> Any:
        await self._travel()
        result = work()
        await self._travel()
        return result

    async def _travel(self) -> None:
        await asyncio.sleep(self._random.random() ** 4 * _LONGEST_DELAY_SECONDS)
        if (left := self._down_until - asyncio.get_running_loop().time()) > 0:
            self.calls_in_outages += 1
            if not self._hangs:
                raise DatabaseFailed("the connection was refused")
            await asyncio.sleep(left)
        if self._random.random() < _FAILURE_CHANCE:
            raise DatabaseFailed("the connection was lost")
