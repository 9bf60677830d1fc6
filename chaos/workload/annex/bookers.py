"""The clients that submit the annex's requests, and those that move and run them."""

import itertools
from random import Random

from chaos.workload.annex import catalog
from chaos.workload.calls import Calls, Client
from chaos.workload.catalog import Document
from chaos.workload.clients import LIST_HOSTS, LIST_REQUESTS, REQUESTS, Holder

_IDS = 3
_HOP = "member", "index", "target"


def _action_path(view: Document, action: str) -> str:
    return f"{REQUESTS}/{view['id']}/{action}?tenant={view['tenant']}&uid={view['uid']}"


def _hops(moves: list[Document]) -> Document:
    return {"moves": [{field: move[field] for field in _HOP} for move in moves]}


class Booker(Holder):
    """Submits under a few ids, watches them, and renews, resizes, moves and releases them."""

    usual_wait = 0.1, 0.3  # Its calls pass through the coordinator, and take longer.

    async def step(self) -> None:
        id, chance = f"{self.name}-{self.random.randrange(_IDS)}", self.random.random()
        if chance < 0.1:
            paths = LIST_REQUESTS, LIST_REQUESTS, LIST_HOSTS, "/v1/queue?limit=1000", "/v1/tenants?limit=1000"
            await self.call("GET", self.random.choice(paths))
        elif id not in self.held:
            body = self.named(id, catalog.draw_request(self.random, self.calls.size) | {"tenant": self.tenant})
            view = await self.place(body, copies=2 if chance < 0.2 else 1, seconds=self.haste())
            if view and view["state"] == "placed" and self.random.random() < 0.5:
                await self._change(body, view)
        elif chance < 0.25:
            await self.release(id, seconds=self.haste())
        elif (read := await self.call("GET", self.path(id, "wait=0.1" if chance < 0.35 else ""))).status == 200:
            if "ended_at" in read.reply:
                await self.release(id)
            elif read.reply["state"] == "placed":
                await self._change(self.held[id][0], read.reply)

    async def _change(self, body: Document, view: Document) -> None:
        features = self.calls.size.annex
        if "ttl" in body:
            for _ in range(self.random.randint(0, 2)):
                await self.rest(self.random.uniform(0.1, 0.4) * body["ttl"])
                await self.call("POST", _action_path(view, "renew"), seconds=self.haste())
        if "moves" in view:
            await self._settle_move(view)
        elif "unit" in body:
            return
        elif "moves" in features and self.random.random() < 0.5:
            source = self.random.choice(view["instances"])["host"]
            claim = await self.call("POST", _action_path(view, "move"), {"source": source}, seconds=self.haste())
            if claim.status in (200, 201) and self.random.random() < 0.6:
                await self._settle_move(claim.reply)
        elif "resizes" in features and not body.keys() & {"phases", "run"}:
            size = {"resources": {"slot": self.random.randint(1, 4)}}
            await self.call("POST", _action_path(view, "resize"), size, seconds=self.haste())

    async def _settle_move(self, view: Document) -> None:
        action = self.random.choice(("move/confirm", "move/confirm", "move/abort"))
        await self.call("POST", _action_path(view, action), _hops(view["moves"]), seconds=self.haste())


class Drainer(Client):
    """Carries out plans for other clients' requests, so that its moves race their releases."""

    async def step(self) -> None:
        await self.dawdle(3)
        if self.random.random() < 0.3:
            await self._carry_out("/v1/defrag")
            return
        host = f"/v1/hosts/{self.random.choice(catalog.HOSTS[1:])}"
        await self._carry_out(f"{host}/drain")
        await self.dawdle(2)
        await self.until_answered("POST", f"{host}/uncordon")

    async def _carry_out(self, path: str) -> None:
        plan = await self.call("POST", path, seconds=self.calls.size.patience)
        for step in plan.reply["steps"] if plan.status == 200 else ():
            if step["tenant"] == "default" or self.stopping:  # A plain request must stay where it was put.
                continue
            if (await self.call("POST", _action_path(step, "move"), _hops(step["moves"]))).status in (200, 201):
                await self.call("POST", _action_path(step, "move/confirm"), _hops(step["moves"]))


class Worker(Client):
    """Takes the hosts' jobs, and reports that they have ended. It runs nothing."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._attempts = (f"a{number}" for number in itertools.count(1))

    async def step(self) -> None:
        path = f"/v1/hosts/{self.random.choice(catalog.HOSTS)}/jobs"
        pulled = await self.call("GET", path)
        for job in pulled.reply["jobs"] if pulled.status == 200 else ():
            state = self.random.choice(("succeeded", "failed")) if job["attempt"] else "running"
            report = {field: job[field] for field in ("tenant", "request")}
            report |= {"attempt": job["attempt"] or next(self._attempts), "state": state}
            await self.call("PUT", f"{path}/{job['key']}", report, seconds=self.haste())
        await self.rest(self.random.uniform(2, 10) / self.calls.size.rate)
