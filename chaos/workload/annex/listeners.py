"""The clients that go on after the faults have ended: hosts' heartbeats, and readers of the event stream."""

import asyncio
from random import Random

from chaos.workload.calls import Calls, Client

EVENTS = "/v1/events"

_BEATS_PER_GRACE = 5
_LISTEN_SECONDS = 0.3, 1.5


class Pulse(Client):
    """One host's heartbeats. They go to every replica and wait for no answer, so a silence is never the sender's."""

    def __init__(self, host: str, calls: Calls, random: Random) -> None:
        super().__init__(host, calls, random)
        self.path, self.body = f"/v1/hosts/{host}/heartbeat", {"grace": calls.size.grace_seconds}

    async def beat(self) -> None:
        """Until cancelled."""
        size = self.calls.size
        async with asyncio.TaskGroup() as beats:
            while True:
                for replica in self.calls.cluster.replicas():
                    beats.create_task(
                        self.calls.make(self.name, replica, "POST", self.path, self.body, size.patience, paced=False)
                    )
                await asyncio.sleep(size.grace_seconds / _BEATS_PER_GRACE)

    async def step(self) -> None:
        """For a flaky host: heard for a while, then silent for long enough to be lost."""
        grace = self.calls.size.grace_seconds
        for _ in range(self.random.randint(0, 2 * _BEATS_PER_GRACE)):
            if not self.stopping:
                await self.call("POST", self.path, self.body)
                await self.rest(grace / _BEATS_PER_GRACE)
        await self.rest(self.random.uniform(1, 3) * grace)


class Follower(Client):
    """Reads the event stream in short stretches, each at another replica. Some it reads twice."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self.after = ""
        self.released: str | None = None
        """The request that it last heard to be released."""

    async def follow(self) -> None:
        """Until cancelled."""
        while True:
            await self.step()
            await asyncio.sleep(0.05)

    async def step(self) -> None:
        path = f"{EVENTS}?after={self.after}" if self.after else EVENTS
        seconds = self.random.uniform(*_LISTEN_SECONDS)
        heard = await self.calls.listen(self.name, self.other_replica(), path, seconds)
        if heard.status == 200 and (not self.after or self.random.random() < 0.8):
            for event in heard.reply["events"]:
                self.after = event["id"]
                if event["action"] == "released":
                    self.released = event["name"]
