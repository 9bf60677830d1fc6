"""The kinds of client. Each id has one client, which settles every doubt about it before it goes on."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Iterable
from random import Random
from typing import Any

from chaos.history import Operation
from chaos.workload import catalog
from chaos.workload.calls import Calls, Client
from chaos.workload.catalog import Document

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


class Tenant(Holder):
    """Keeps the cluster near full with every kind of request, over a few ids that it uses again and again."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._fresh_ids = (f"{name}-{number}" for number in itertools.count(1))
        self._ids = list(itertools.islice(self._fresh_ids, max(2, 6 * calls.size.hosts // calls.size.clients)))

    async def step(self) -> None:
        chance = self.random.random
        if chance() < 0.08:
            return await self._look_around()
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

    async def _look_around(self) -> None:
        size = self.calls.size
        paths = [LIST_REQUESTS, LIST_HOSTS, *[f"/v1/hosts/h{self.random.randrange(size.hosts)}"] * 3]
        if self.random.random() < 0.3:
            await self.call("POST", DRY_RUN, self._draw(f"{self.name}-dry"))
        else:
            await self.call("GET", self.random.choice([*paths, LIST_POOLS] if catalog.pools(size) else paths))

    def _draw(self, id: str) -> Document:
        return self.named(id, catalog.draw_request(self.random, self.calls.size))


class Sitter(Holder):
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
