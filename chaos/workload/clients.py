"""The workload's clients, and the recorded calls by which they reach a cluster.

Each id has one client, which settles every doubt about it before it goes on.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from random import Random
from typing import Any, Protocol

from chaos.history import Operation, Recorder
from chaos.workload import catalog
from chaos.workload.catalog import Document, Size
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
    """The workload's only way to a cluster: calls are paced, limited in time, and recorded."""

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
    """The base of all clients.

    Calls within one step follow each other at once; the pause that keeps the rate comes between steps.
    """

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


REQUESTS = "/v1/requests"
DRY_RUN = f"{REQUESTS}?dry_run=true"
LIST_REQUESTS = f"{REQUESTS}?limit=1000"
LIST_HOSTS = "/v1/hosts?limit=1000"
LIST_POOLS = "/v1/pools?limit=1000"

_LEAST_ATTEMPTS = 10  # A machine that stands still uses up the time, but not the attempts.
_RETRY_SECONDS = 0.25


def request_path(tenant: str, id: str, query: str = "") -> str:
    query = "&".join(filter(None, ("" if tenant == "default" else f"tenant={tenant}", query)))
    return f"{REQUESTS}/{id}" + (f"?{query}" if query else "")


class Holder(Client):
    """A client that places and releases."""

    def __init__(self, name: str, calls: Calls, random: Random, tenant: str = "default") -> None:
        super().__init__(name, calls, random)
        self.tenant = tenant
        self.held: dict[str, tuple[Document, str]] = {}
        """By id: the body that was sent, and the uid that it got."""
        self.unsettled: list[str] = []
        """Ids for which a call may yet land."""
        self.last_refused = False
        self._serials = itertools.count(1)

    def named(self, id: str, request: Document) -> Document:
        # The serial comes back in every view, which tells the uses of one id apart.
        return {"id": id, **request, "annotations": {"serial": next(self._serials)}}

    def path(self, id: str, query: str = "") -> str:
        return request_path(self.tenant, id, query)

    async def place(self, body: Document, *, copies: int = 1, seconds: float | None = None) -> Document | None:
        """Returns the request, if a reply showed it."""
        id = body["id"]
        self.unsettled.append(id)
        sends = await asyncio.gather(*(self.call("POST", REQUESTS, body, seconds=seconds) for _ in range(copies)))
        if any(send.in_doubt for send in sends) and self.random.random() < 0.5:
            sends.append(await self.call("POST", REQUESTS, body))
        placed = [send for send in sends if send.status in (200, 201, 202)]
        self.last_refused = any(send.status == 409 for send in sends)
        if placed:
            self.held[id] = body, placed[0].reply["uid"]
        elif any(send.code == "id_conflict" for send in sends):
            await self.read(id)
        if placed or not any(send.in_doubt or send.code == "id_conflict" for send in sends):
            self.unsettled.remove(id)
        else:
            await self.release(id)
        return placed[0].reply if placed else None

    async def release(self, id: str, *, seconds: float | None = None) -> None:
        _, uid = self.held.pop(id, (None, None))
        if id not in self.unsettled:
            self.unsettled.append(id)
        path = self.path(id, f"uid={uid}" if uid and self.random.random() < 0.3 else "")
        operation = await self.call("DELETE", path, seconds=seconds)
        if operation.in_doubt:
            operation = await self.until_answered("DELETE", path)
        if not operation.in_doubt:
            self.unsettled.remove(id)

    async def read(self, id: str) -> Operation:
        return await self.call("GET", self.path(id))


class Stalled(Exception):
    pass


class Operator(Holder):
    """Sets up and winds down, when no fault is left to excuse a call that keeps failing."""

    async def insist(self, method: str, path: str, body: Any = None, replica: str | None = None) -> Operation:
        return await self.persist(
            lambda: self.call(method, path, body, seconds=self.calls.size.patience, replica=replica)
        )

    async def persist(self, attempt: Callable[[], Awaitable[Operation]]) -> Operation:
        loop = asyncio.get_running_loop()
        deadline, attempts = loop.time() + self.calls.size.recovery_seconds, 0
        while attempts < _LEAST_ATTEMPTS or loop.time() < deadline:
            operation = await attempt()
            if not operation.in_doubt and operation.code != "undecided":
                return operation
            attempts += 1
            await asyncio.sleep(_RETRY_SECONDS)
        raise Stalled

    async def release_all(self, requests: Iterable[Document]) -> None:
        """Of each, only the tenant and the id count."""
        for path in dict.fromkeys(request_path(each["tenant"], each["id"]) for each in requests):
            await self.insist("DELETE", path)


class TenantClient(Holder):
    """Keeps the cluster near full with every kind of request, over a few ids that it uses again and again."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._fresh_ids = (f"{name}-{number}" for number in itertools.count(1))
        self._ids = list(itertools.islice(self._fresh_ids, max(2, 6 * calls.size.hosts // calls.size.clients)))

    async def step(self) -> None:
        chance = self.random.random
        if chance() < 0.08:
            return await self._read_at_random()
        slot = self.random.randrange(len(self._ids))
        id = self._ids[slot]
        if id not in self.held:
            await self.place(self._draw(id), copies=2 if chance() < 0.15 else 1, seconds=self.haste())
        elif chance() < 0.15:
            await self.call("POST", REQUESTS, self.held[id][0], seconds=self.haste())
        elif chance() < (0.8 if self.last_refused else 0.25):  # Mostly, only a full cluster is relieved.
            await self.release(id, seconds=self.haste())
            if chance() < 0.05:  # Left alone, its tombstone is swept in time.
                self._ids[slot] = next(self._fresh_ids)
            elif chance() < 0.4 and not self.stopping:
                await self.place(self._draw(id))
        if chance() < 0.25:
            await self.read(id)
        return None

    async def _read_at_random(self) -> None:
        size = self.calls.size
        paths = [LIST_REQUESTS, LIST_HOSTS, *[f"/v1/hosts/h{self.random.randrange(size.hosts)}"] * 3]
        if self.random.random() < 0.3:
            await self.call("POST", DRY_RUN, self._draw(f"{self.name}-dry"))
        else:
            await self.call("GET", self.random.choice([*paths, LIST_POOLS] if catalog.pools(size) else paths))

    def _draw(self, id: str) -> Document:
        return self.named(id, catalog.draw_request(self.random, self.calls.size))


class SeatClient(Holder):
    """Takes and frees the seat that it is named after, and asks every replica at once whether it noticed.

    It leaves the seat free until all have answered, so that one that wakes from a pause has no excuse to refuse.
    """

    async def step(self) -> None:
        size, seat = self.calls.size, {"resources": {"seat": 1}, "where": {"host": self.name}}
        await self.place(self.named(self.name, seat))
        await self.rest(self.random.uniform(0.2, 1.8) * size.seat_seconds)
        if self.stopping:
            return
        await self.release(self.name, seconds=size.patience / 20)
        dry = self.named(f"{self.name}-dry", seat)
        questions = [("POST", DRY_RUN, dry)] * 3 + [("GET", f"{REQUESTS}/{self.name}", None)]
        await asyncio.gather(
            *(
                self.call(*self.random.choice(questions), seconds=size.patience, replica=replica)
                for replica in self.calls.cluster.replicas()
            )
        )


class Editor(Client):
    """Adds a host, resizes and cordons it, and deletes it once it is empty.

    An edit without a reply may land at any time, so each host has a new name and its doubts end with it.
    """

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._numbers = itertools.count(1)

    async def step(self) -> None:
        number = next(self._numbers)
        name = f"extra{number}"
        path = f"/v1/hosts/{name}"
        await self._edit("PUT", path, catalog.host(name, number, 8))
        for _ in range(self.random.randint(2, 6)):
            if self.random.random() < 0.3:
                await self._edit("POST", f"{path}/cordon")
                await self._edit("POST", f"{path}/uncordon")
            else:
                await self._edit("PUT", path, catalog.host(name, number, self.random.choice((1, 2, 4, 8))))
        await self._edit("POST", f"{path}/cordon")
        while await self._edit("DELETE", path) == "in_use":
            pass

    async def _edit(self, method: str, path: str, body: Document | None = None) -> str | None:
        if self.stopping:
            return None
        operation = await self.until_answered(method, path, body)
        if self.random.random() < 0.5:
            await self.call("GET", path.removesuffix("/cordon").removesuffix("/uncordon"))
        await self.dawdle()
        return operation.code


class GpuEditor(Client):
    """Takes the first GPU of one host out of service, and puts it back."""

    async def step(self) -> None:
        for action, times in ("cordon", 4), ("uncordon", 2):
            if not self.stopping:
                await self.until_answered("POST", f"/v1/hosts/h1/{action}", {"gpus": [0]})
                await self.dawdle(times)
