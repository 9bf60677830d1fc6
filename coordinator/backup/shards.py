"""What a backup or a restore asks of every shard. Both only help: no promise rests on an answer."""

import asyncio
import contextlib
from collections.abc import Iterator

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from ring.link import Method

_RELOAD_SECONDS = 5.0


class Pause(Struct, frozen=True):
    id: str
    ended: bool


PAUSE = Method("pause", Pause, Done)
RELOAD = Method("reload", Done, Done)


class Shards:
    def __init__(self, context: Context) -> None:
        self._context = context
        context.link.serve(PAUSE, self._on_pause)
        context.link.serve(RELOAD, self._on_reload)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Transactions that are in flight still land, and the pause lapses after `PAUSE_SECONDS`."""
        id = self._context.world.token()
        self._tell_all(Pause(id, ended=False))
        try:
            yield
        finally:
            self._tell_all(Pause(id, ended=True))

    async def reload(self) -> None:
        """An idle owner would otherwise notice a restore only at its next transaction."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELOAD_SECONDS):
                await self._context.ask_all(self._context.membership.ring.members, RELOAD, Done())

    def _tell_all(self, pause: Pause) -> None:
        self._apply(pause)
        for name in self._context.membership.ring.members:
            if name != self._context.name:
                self._context.link.notify(name, PAUSE, pause)

    def _apply(self, pause: Pause) -> None:
        pauses = self._context.shard.slice.pauses
        if pause.ended:
            pauses.end(pause.id)
        else:
            pauses.begin(pause.id)

    async def _on_pause(self, pause: Pause) -> Done:
        self._apply(pause)
        return Done()

    async def _on_reload(self, _: Done) -> Done:
        await self._context.store.sync()
        await self._context.shard.barrier()
        return Done()
