"""A cluster whose ledger a test can back up, lose, restore, restart and put back from a copy, all at one URL."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

from ringyard.cli.main import run
from tests.support.door import running_door


class Losable:
    """Stands for whichever `Door` is open."""

    def __init__(self, folder, stack):
        self._folder, self._stack, self._door, self._stores = folder, stack, None, 0

    def __getattr__(self, name):
        return getattr(self._door, name)

    async def lose(self):
        self._stores += 1
        await self.restart()

    async def copy_files(self):
        """As a snapshot of the disk would: the cluster goes on."""
        shutil.copytree(self._folder / f"store{self._stores}", self._folder / "copy")

    async def put_files_back(self):
        self._stores += 1
        shutil.copytree(self._folder / "copy", self._folder / f"store{self._stores}")
        await self.restart()

    async def restart(self):
        await self._stack.aclose()
        opening = running_door(self._folder / f"store{self._stores}", port=self._door.port if self._door else 0)
        self._door = await self._stack.enter_async_context(opening)

    async def command(self, *words):
        assert await asyncio.to_thread(run, [*map(str, words), "--url", self.url]) == 0

    async def back_up(self):
        await self.command("backup", self._folder / "backup")

    async def restore(self):
        await self.command("restore", self._folder / "backup")


@asynccontextmanager
async def losable_door(folder):
    async with AsyncExitStack() as stack:
        await (door := Losable(folder, stack)).lose()
        yield door
