"""The one way in which the workload reaches a cluster: paced, with a time limit, and recorded."""

import asyncio
import contextlib
from collections.abc import Awaitable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Protocol

from chaos.history import Operation, Recorder
from chaos.workload.size import Size
from ring.backoff import Backoff

Reply = tuple[int, Any]
"""A status, and the body as plain JSON data (None if empty), which nobody changes afterwards."""


class Cluster(Protocol):
    def replicas(self) -> Sequence[str]:
        """Those that a client might try now, dead and paused ones included. Never empty."""

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        """None if no reply will come. Being cancelled must hang up, so that the replica can tell."""

    async def listen(self, replica: str, path: str, seconds: float) -> Reply | None:
        """Read an event stream until it ends, or for so long. The body of a 200 has the `events` that came."""

    def own_address(self) -> str:
        """A TCP port that belongs to this run, for probes to connect to."""


class Calls:
    def __init__(self, cluster: Cluster, recorder: Recorder, size: Size) -> None:
        self.cluster = cluster
        self.size = size
        self.stopping = asyncio.Event()
        self.budget: int | None = None
        self._recorder = recorder
        self._next_turn = 0.0

    def at_pace(self, pace: float) -> "Calls":
        """For clients that stop with these, but have a rate of their own: a multiple of this one."""
        others = Calls(self.cluster, self._recorder, replace(self.size, rate=pace * self.size.rate))
        others.stopping = self.stopping
        return others

    async def make(
        self, client: str, replica: str, method: str, path: str, body: Any, seconds: float, *, paced: bool = True
    ) -> Operation:
        if paced:
            self._next_turn = max(self._next_turn, asyncio.get_running_loop().time()) + 1 / self.size.rate
        if self.budget is not None:
            self.budget -= 1
            if self.budget <= 0:
                self.stopping.set()
        return await self.record(
            client, replica, method, path, body, self.cluster.call(replica, method, path, body), seconds
        )

    async def listen(self, client: str, replica: str, path: str, seconds: float) -> Operation:
        return await self.record(client, replica, "GET", path, None, self.cluster.listen(replica, path, seconds), None)

    async def record(
        self,
        client: str,
        replica: str,
        method: str,
        path: str,
        body: Any,
        call: Awaitable[Reply | None],
        seconds: float | None,
    ) -> Operation:
        invoked, reply = self._recorder.now(), None
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    reply = await call
        finally:
            operation = Operation(client, replica, invoked, self._recorder.now(), method, path, body, *(reply or ()))
            self._recorder.add(operation)
        return operation

    def backlog(self) -> float:
        """The seconds until the calls made so far are within the rate."""
        return max(0.0, self._next_turn - asyncio.get_running_loop().time())


class Client:
    """Calls within one step follow each other at once; the pause that keeps the rate comes between steps."""

    usual_wait = 0.02, 0.1
    """The least and the most of the patience for which it mostly waits."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        self.name = name
        self.calls = calls
        self.random = random
        self._last_replica = ""
        self._silent_replica = ""

    @property
    def stopping(self) -> bool:
        return self.calls.stopping.is_set()

    async def run(self) -> None:
        while not self.stopping:
            await self.step()
            await self.rest(0.01)
            while self.calls.backlog() and not self.stopping:
                await self.rest(self.calls.backlog() + self.random.random() * 2 / self.calls.size.rate)

    async def step(self) -> None:
        raise NotImplementedError

    async def rest(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.calls.stopping.wait()

    async def dawdle(self, times: int = 1) -> None:
        await self.rest(times * self.random.uniform(5, 40) / self.calls.size.rate)

    def haste(self) -> float | None:
        """Now and then, a time limit so short that the client hangs up in mid-call."""
        return 10 ** self.random.uniform(-3, -0.7) if self.random.random() < 0.15 else None

    def other_replica(self) -> str:
        """Another than for the call before, which is what shows a stale one."""
        replicas = self.calls.cluster.replicas()
        others = [each for each in replicas if each not in (self._last_replica, self._silent_replica)]
        self._last_replica = self.random.choice(others or replicas)
        if self.random.random() < 0.2:
            self._silent_replica = ""
        return self._last_replica

    async def call(
        self, method: str, path: str, body: Any = None, *, seconds: float | None = None, replica: str | None = None
    ) -> Operation:
        replica = replica or self.other_replica()
        operation = await self.calls.make(self.name, replica, method, path, body, seconds or self._time_limit())
        if operation.status is None:
            self._silent_replica = replica
        return operation

    async def until_answered(self, method: str, path: str, body: Any = None) -> Operation:
        """The result is still in doubt only if the workload is stopping."""
        pauses = Backoff(0.05, 0.5).pauses()
        while (operation := await self.call(method, path, body)).in_doubt and not self.stopping:
            await self.rest(next(pauses) + self.calls.backlog())
        return operation

    def _time_limit(self) -> float:
        # The patient see what a replica says on waking; the others keep the cluster busy while it sleeps.
        patience = self.calls.size.patience
        return patience if self.random.random() < 0.25 else self.random.uniform(*self.usual_wait) * patience
