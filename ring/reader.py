"""Single reads, gathered into one call to the store."""

import asyncio

from ring.errors import Unavailable
from ring.store import Node, Store
from ring.tasks import Tasks


class Reader:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._waiting: list[tuple[str, asyncio.Future[Node | None]]] = []
        self._reading = False

    async def read(self, path: str) -> Node | None:
        """The read is sent after this call begins, so it is as fresh as one of its own."""
        future: asyncio.Future[Node | None] = asyncio.get_running_loop().create_future()
        self._waiting.append((path, future))
        if not self._reading:
            self._reading = True
            self._tasks.start(self._drain())
        return await future

    async def _drain(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, []
                try:
                    nodes = await self._store.read([path for path, _ in batch])
                except Unavailable as error:
                    for _, future in batch:
                        if not future.done():
                            future.set_exception(error)
                    continue
                for (_, future), node in zip(batch, nodes, strict=True):
                    if not future.done():
                        future.set_result(node)
        finally:
            self._reading = False
