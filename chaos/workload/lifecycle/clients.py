"""The clients of the lifecycle workload.

Hosts' heartbeats and the readers of the event stream go on after the faults have ended.

An edit of config without a reply may land at any time. So editors often take a new name, which ends their doubts.
"""

import asyncio
import contextlib
import itertools
from random import Random
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from chaos.history import AUDIT, Operation
from chaos.workload.catalog import Document
from chaos.workload.clients import DRY_RUN, LIST_HOSTS, LIST_REQUESTS, REQUESTS, Calls, Client, Holder, Reply
from chaos.workload.lifecycle import catalog
from coordinator.backup.audit import audit
from coordinator.backup.ledger_copy import LedgerCopy, fill
from coordinator.backup.messages import LedgerCatchUp, LedgerChanges, LedgerPage, LedgerStart
from ring.errors import Fault, Unavailable
from ring.tasks import Tasks

_HOP = "member", "index", "target"


def _action_path(view: Document, action: str) -> str:
    return f"{REQUESTS}/{view['id']}/{action}?tenant={view['tenant']}&uid={view['uid']}"


def _hops(moves: list[Document]) -> Document:
    return {"moves": [{field: move[field] for field in _HOP} for move in moves]}


class Submitter(Holder):
    """Submits under a few ids, watches them, and renews, resizes, edits, moves and releases them."""

    usual_wait = 0.1, 0.3  # Its calls pass through the coordinator, and take longer.
    ids = 3

    async def step(self) -> None:
        id, chance = f"{self.name}-{self.random.randrange(self.ids)}", self.random.random()
        if chance < 0.1:
            paths = LIST_REQUESTS, LIST_REQUESTS, LIST_HOSTS, "/v1/queue?limit=1000", "/v1/tenants?limit=1000"
            await self.call("GET", self.random.choice(paths))
        elif id not in self.held:
            body = self.named(id, self._draw())
            view = await self.place(body, copies=2 if chance < 0.2 else 1, seconds=self.haste())
            if view and view["state"] == "placed" and self.random.random() < 0.5:
                await self._change(body, view)
        elif chance < 0.25:
            await self.release(id, seconds=self.haste())
        elif (read := await self.call("GET", self.path(id, "wait=0.1" if chance < 0.35 else ""))).status == 200:
            if "ended_at" in read.reply:
                await self.release(id)
            elif "edits" in self.calls.size.lifecycle and "unit" not in read.reply and self.random.random() < 0.4:
                await self._edit(read.reply)
            elif read.reply["state"] == "placed":
                await self._change(self.held[id][0], read.reply)

    def _draw(self) -> Document:
        """Now and then it comes after one of this client's jobs."""
        request = catalog.draw_request(self.random, self.calls.size) | {"tenant": self.tenant}
        jobs = [id for id, (body, _) in self.held.items() if "run" in body]
        if jobs and "unit" not in request and self.random.random() < 0.3:
            return {"wait": "forever"} | request | {"after": [self.random.choice(jobs)]}
        return request

    async def _change(self, body: Document, view: Document) -> None:
        features = self.calls.size.lifecycle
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
        elif not body.keys() & {"phases", "run"}:
            number = self.random.randint(1, 4)
            resizes = {"resizes": {"resources": {"slot": number}}, "scaling": {"count": number}}
            if allowed := [resize for feature, resize in resizes.items() if feature in features]:
                await self.call("POST", _action_path(view, "resize"), self.random.choice(allowed), seconds=self.haste())

    async def _edit(self, view: Document) -> None:
        edit = self.random.choice(
            [{"priority": self.random.randint(0, 2)}] * 2 + [{"max_runtime": self.random.randint(1, 4)}]
        )
        await self.call("PATCH", self.path(view["id"], f"uid={view['uid']}"), edit, seconds=self.haste())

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


class JobWorker(Client):
    """Takes the hosts' jobs, and reports that they have ended. It runs nothing."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._attempts = (f"a{number}" for number in itertools.count(1))

    async def step(self) -> None:
        path = f"/v1/hosts/{self.random.choice(catalog.HOSTS)}/jobs"
        pulled = await self.call("GET", path)
        for job in pulled.reply["jobs"] if pulled.status == 200 else ():
            if job["attempt"] and job["awaits_peers"]:
                continue
            state = self.random.choice(("succeeded", "failed")) if job["attempt"] else "running"
            report = {field: job[field] for field in ("tenant", "request")}
            report |= {"attempt": job["attempt"] or next(self._attempts), "state": state}
            await self.call("PUT", f"{path}/{job['key']}", report, seconds=self.haste())
        await self.rest(self.random.uniform(2, 10) / self.calls.size.rate)


USAGE = "/v1/profiles/task/usage?tenant=free"


class PolicyEditor(Client):
    """Sets one policy after another over one tenant, and opens and closes it by its readings."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self.openings: list[tuple[str, Document]] = []
        """The reports after which the present policy holds nothing back."""
        self._numbers = itertools.count(1)

    async def step(self) -> None:
        name, host = f"rule{next(self._numbers)}", self.random.choice(catalog.HOSTS)
        rule, paths = self.random.choice(
            (
                ({"gate": f"site.{name} == 1"}, ["/v1/metrics/site"]),
                ({"filter": f"host.metrics.{name} == 1"}, [f"/v1/metrics/hosts/{each}" for each in catalog.HOSTS]),
                ({"filter": f"host.name != '{host}'"}, []),
            )
        )
        self.openings = [(path, {"values": {name: 1}, "ttl": "10m"}) for path in paths]
        await self.until_answered(
            "PUT", f"/v1/policies/{name}", rule | {"when": f"request.tenant == '{catalog.RULED}'"}
        )
        for turn in range(self.random.randint(2, 5)):
            for path in self.random.sample(paths, (len(paths) + 1) // 2) if not self.stopping else ():
                await self.until_answered("PUT", path, {"values": {name: turn % 2}, "ttl": "30s"})
            await self._ask_every_replica(host)
            await self.dawdle(4)
        if not self.stopping:
            await self.until_answered("DELETE", f"/v1/policies/{name}")

    async def _ask_every_replica(self, host: str) -> None:
        """It needs no room, so a full host cannot hide that a replica has missed the news."""
        dry = {"id": "policy-dry", "tenant": catalog.RULED, "resources": {}, "where": {"host": host}}
        await asyncio.gather(*(self.call("POST", DRY_RUN, dry, replica=each) for each in self.calls.cluster.replicas()))


class QuotaEditor(Client):
    """Raises and lowers the capped tenant's quota, and moves it to a class or to a parent."""

    async def step(self) -> None:
        await self.dawdle(4)
        await self.call("PUT", f"/v1/tenants/{catalog.CAPPED}", catalog.draw_cap(self.random))


class ConfigEditor(Client):
    """Writes, reads back and deletes documents that bind no request, and teaches a profile."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._numbers = itertools.count(1)

    async def step(self) -> None:
        number, kind = next(self._numbers), self.random.choice(("tenants", "policies", "profiles", "probes"))
        path = f"/v1/{kind}/paper{number}"
        for version in range(1, self.random.randint(2, 3)):
            await self.until_answered("PUT", path, self._document(kind, version))
            await self.call("GET", f"/v1/{kind}?limit=1000")
        run = {"run": str(number), "samples": [{"at": 60, "used": {"cpu": 1}}]}
        await self.until_answered("POST", USAGE, run)
        await self.call("GET", USAGE)
        await self.dawdle(4)
        if number > 3 and not self.stopping:  # The first few stay to the end.
            await self.until_answered("DELETE", path)

    def _document(self, kind: str, version: int) -> Document:
        documents: dict[str, Document] = {
            "tenants": {"weight": version, "max_priority": version},
            "policies": {"gate": "false", "when": "request.tenant == 'nobody'", "priority": version},
            "profiles": {"resources": {"slot": version}},
            "probes": {"tcp": {"address": self.calls.cluster.own_address()}, "every": 1 + version},
        }
        return documents[kind]


EVENTS = "/v1/events"

_BEATS_PER_GRACE = 5
_LISTEN_SECONDS = 0.3, 1.5


class HeartbeatSender(Client):
    """One host's heartbeats. They go to every replica and wait for no answer, so a silence is never the sender's."""

    def __init__(self, host: str, calls: Calls, random: Random) -> None:
        super().__init__(host, calls, random)
        self.path, self.body = f"/v1/hosts/{host}/heartbeat", {"grace": calls.size.grace_seconds}

    async def beat(self) -> None:
        """Until cancelled."""
        beats = Tasks()  # A TaskGroup cancels in the order of memory addresses, which a seed does not fix.
        try:
            while True:
                for replica in self.calls.cluster.replicas():
                    beats.start(self._send(replica))
                await asyncio.sleep(self.calls.size.grace_seconds / _BEATS_PER_GRACE)
        finally:
            await beats.cancel()

    async def _send(self, replica: str) -> None:
        await self.calls.make(self.name, replica, "POST", self.path, self.body, self.calls.size.patience, paced=False)

    async def step(self) -> None:
        """For a flaky host: heard for a while, then silent for long enough to be lost."""
        grace = self.calls.size.grace_seconds
        for _ in range(self.random.randint(0, 2 * _BEATS_PER_GRACE)):
            if not self.stopping:
                await self.call("POST", self.path, self.body)
                await self.rest(grace / _BEATS_PER_GRACE)
        await self.rest(self.random.uniform(1, 3) * grace)


class EventReader(Client):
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


T = TypeVar("T")

_TRIES = 5


class Auditor(Client):
    """Does what `ringyard audit` does, recorded as one operation with its findings."""

    async def step(self) -> None:
        await self.dawdle(4)
        if not self.stopping:
            await self.audit()

    async def audit(self) -> Operation:
        return await self.calls.record(
            self.name, "any", AUDIT, "/v1/ledger", None, self._audit(), self.calls.size.patience
        )

    async def start(self) -> LedgerStart:
        return await self._ask(LedgerStart, "GET", "/v1/ledger")

    async def page(self, cursor: str | None) -> LedgerPage:
        return await self._ask(
            LedgerPage, "GET", "/v1/ledger/records" + (f"?{urlencode({'cursor': cursor})}" * bool(cursor))
        )

    async def changes(self, question: LedgerCatchUp) -> LedgerChanges:
        return await self._ask(LedgerChanges, "POST", "/v1/ledger/changes", msgspec.to_builtins(question))

    async def _audit(self) -> Reply | None:
        with contextlib.closing(LedgerCopy()) as snapshot:
            try:
                await fill(snapshot, self)
            except Fault:
                return None
            return 200, {"differences": list(map(str, audit(snapshot)))}

    async def _ask(self, kind: type[T], method: str, path: str, body: Any = None) -> T:
        for _ in range(_TRIES):
            reply = await self.calls.cluster.call(self.other_replica(), method, path, body)
            if reply and reply[0] == 200:
                return msgspec.convert(reply[1], kind)
        raise Unavailable("no replica gave its part of the snapshot")
