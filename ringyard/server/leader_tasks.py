"""Leader tasks: one task for each config document of some kind, as long as this replica is the coordinator."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

from coordinator.replica import Replica
from ring.errors import Fault
from ring.tasks import Controllers, Signal, Tasks
from scheduler.model.config import Config

T = TypeVar("T")

_LOOK_SECONDS = 0.1
_READ_SECONDS = 0.5


@dataclass
class LeaderTask(Generic[T]):
    name: str
    """Of the controller that its tasks are supervised as."""
    wanted: Callable[[Config], Mapping[str, T]]
    perform: Callable[[str, T], Coroutine[Any, Any, None]]
    running: dict[str, tuple[T, asyncio.Task[None]]] = field(default_factory=dict)

    async def align(self, wanted: Mapping[str, T], tasks: Tasks, controllers: Controllers) -> None:
        """An old task has ended before the one for its new document starts."""
        stale = [name for name, (document, task) in self.running.items() if task.done() or wanted.get(name) != document]
        ending = [self.running.pop(name)[1] for name in stale]
        for task in ending:
            task.cancel()
        if ending:
            await asyncio.wait(ending)
        for name, document in wanted.items():
            if name not in self.running:
                work = controllers.supervise(self.name, partial(self.perform, name, document))
                self.running[name] = document, tasks.start(work)


class LeaderTasks:
    def __init__(self, replica: Replica) -> None:
        self._replica = replica
        self._config: Config | None = None
        """As last read in this term of leader state."""
        self._read = Signal()
        self._tasks = Tasks()

    async def refresh(self) -> Config:
        """Take in every change that was acknowledged before now."""
        config = await self._replica.config.current()
        if config is not self._config:
            self._config = config
            self._read.fire()
        return config

    async def run(self, *leader_tasks: LeaderTask[Any]) -> None:
        """Until cancelled. By then every task has ended."""
        following = Tasks()
        supervise = self._replica.context.controllers.supervise
        following.start(supervise("leader_tasks", self._keep_reading))
        for leader_task in leader_tasks:
            following.start(supervise(leader_task.name, partial(self._follow, leader_task)))
        try:
            await asyncio.Future()
        finally:
            await following.cancel()
            await self._tasks.cancel()

    async def _keep_reading(self) -> None:
        """An idle replica would not notice a change that was made through another."""
        while True:
            if self._replica.context.coordinates:
                with contextlib.suppress(Fault):
                    await self.refresh()
            await self._replica.context.membership.changed.wait(_READ_SECONDS)

    async def _follow(self, leader_task: LeaderTask[Any]) -> None:
        """Apart from the reading, which can hang just when the leader state is lost."""
        while True:
            if not self._replica.context.coordinates:
                self._config = None
            wanted = leader_task.wanted(self._config) if self._config else {}
            await leader_task.align(wanted, self._tasks, self._replica.context.controllers)
            await self._read.wait(_LOOK_SECONDS)
