"""The client of the lifecycle workload that edits the calendar."""

import itertools
from datetime import datetime, timedelta
from random import Random

from chaos.workload.catalog import Document
from chaos.workload.clients import Calls, Client
from chaos.workload.lifecycle import catalog


class CalendarEditor(Client):
    """Takes one host after another, for maintenance or as a loan: from now until it is deleted, or for a set time."""

    def __init__(self, name: str, calls: Calls, random: Random) -> None:
        super().__init__(name, calls, random)
        self._numbers = itertools.count(1)

    async def step(self) -> None:
        start = await self._reserve({}, self.random.uniform(0, 1.5))
        if start and not self.stopping:  # The reply has told the cluster's time.
            ahead, length = self.random.uniform(1.5, 3), self.random.uniform(1, 3)
            times = {"start": ahead, "end": ahead + length}
            body = {field: (start + timedelta(seconds=after)).isoformat() for field, after in times.items()}
            await self._reserve(body, ahead + length)
        await self.dawdle(2)

    async def _reserve(self, times: Document, seconds: float) -> datetime | None:
        """Returns the start, if it was acknowledged. The last one of a run stays."""
        path = f"/v1/reservations/window{next(self._numbers)}"
        tenants = self.random.choice(([], [self.random.choice(catalog.tenants(self.calls.size))]))
        body = {"where": {"host": [self.random.choice(catalog.HOSTS)]}, "tenants": tenants} | times
        made = await self.until_answered("PUT", path, body)
        await self.call("GET", "/v1/reservations?limit=1000")
        await self.rest(seconds)
        if not self.stopping:
            await self.until_answered("DELETE", path)
        return datetime.fromisoformat(made.reply["start"]) if made.status in (200, 201) else None
