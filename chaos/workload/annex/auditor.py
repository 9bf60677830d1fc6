"""What `ringyard audit` does, recorded as one operation with its findings. Backups take the same snapshot."""

import contextlib
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from chaos.history import AUDIT, Operation
from chaos.workload.calls import Client, Reply
from coordinator.backup.audit import audit
from coordinator.backup.messages import CatchUp, Changes, Page, Start
from coordinator.backup.snapshot import Snapshot, fill
from ring.errors import Fault, Unavailable

T = TypeVar("T")

_TRIES = 5


class Auditor(Client):
    async def step(self) -> None:
        await self.dawdle(4)
        if not self.stopping:
            await self.audit()

    async def audit(self) -> Operation:
        return await self.calls.record(
            self.name, "any", AUDIT, "/v1/ledger", None, self._audit(), self.calls.size.patience
        )

    async def start(self) -> Start:
        return await self._ask(Start, "GET", "/v1/ledger")

    async def page(self, cursor: str | None) -> Page:
        return await self._ask(Page, "GET", "/v1/ledger/records" + (f"?{urlencode({'cursor': cursor})}" * bool(cursor)))

    async def changes(self, question: CatchUp) -> Changes:
        return await self._ask(Changes, "POST", "/v1/ledger/changes", msgspec.to_builtins(question))

    async def _audit(self) -> Reply | None:
        with contextlib.closing(Snapshot()) as snapshot:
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
