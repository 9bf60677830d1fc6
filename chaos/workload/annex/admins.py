"""The clients that edit config documents and report readings.

An edit without a reply may land at any time, so they often take a new name, and its doubts end with the old one.
"""

import asyncio
import itertools
from random import Random

from chaos.workload.annex import catalog
from chaos.workload.calls import Calls, Client
from chaos.workload.catalog import Document
from chaos.workload.clients import DRY_RUN

USAGE = "/v1/profiles/task/usage?tenant=free"


class Warden(Client):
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
        dry = {"id": "warden-dry", "tenant": catalog.RULED, "resources": {}, "where": {"host": host}}
        await asyncio.gather(*(self.call("POST", DRY_RUN, dry, replica=each) for each in self.calls.cluster.replicas()))


class Bursar(Client):
    """Raises and lowers the capped tenant's quota."""

    async def step(self) -> None:
        await self.dawdle(4)
        quota = {"quota": {"slot": self.random.choice(catalog.QUOTAS)}}
        await self.call("PUT", f"/v1/tenants/{catalog.CAPPED}", quota)


class Clerk(Client):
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
