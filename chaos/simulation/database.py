"""The history's database in a simulation: SQLite in memory, behind a connection that is slow and fails."""

import asyncio
from collections.abc import Callable
from random import Random
from typing import Any

from coordinator.history.database import HistoryDatabase
from coordinator.history.messages import DatabaseFailed
from coordinator.history.service import HistorySettings

_FAILURE_CHANCE = 0.1
_LONGEST_DELAY_SECONDS = 0.4


def unreliable_history(random: Random) -> HistorySettings:
    """A call may fail before it arrives, or after it has been committed."""

    async def travel() -> None:
        await asyncio.sleep(random.random() ** 4 * _LONGEST_DELAY_SECONDS)
        if random.random() < _FAILURE_CHANCE:
            raise DatabaseFailed("the connection was lost")

    async def call(work: Callable[[], Any]) -> Any:
        await travel()
        result = work()
        await travel()
        return result

    return HistorySettings(HistoryDatabase.in_memory(), offload=call)
