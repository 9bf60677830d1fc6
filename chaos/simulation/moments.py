"""Instants that a fault can be aimed at. By chance alone, few faults would fall inside a commit."""

import asyncio
from collections.abc import Callable
from typing import Generic, TypeVar

Who = TypeVar("Who")
What = TypeVar("What")


class Moment(Generic[Who, What]):
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Future[Who], Callable[[What], bool]] = {}

    def happen(self, who: Who, what: What) -> None:
        for future, wanted in self._waiting.items():
            if not future.done() and wanted(what):
                future.set_result(who)

    async def next(self, wanted: Callable[[What], bool], seconds: float) -> Who | None:
        """Returns before the clock moves on from that instant; or None, if it does not come in time."""
        future: asyncio.Future[Who] = asyncio.get_running_loop().create_future()
        self._waiting[future] = wanted
        try:
            await asyncio.wait([future], timeout=seconds)
        finally:
            del self._waiting[future]
        return future.result() if future.done() else None
