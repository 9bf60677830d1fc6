"""A cluster's ledger, over HTTP. Each call is safe to repeat, on any replica."""

from typing import TypeVar

import msgspec

from coordinator.backup.messages import Begin, CatchUp, Changes, Page, Part, Progress, Repair, Repaired, Start
from ringyard.api.replies import RingyardError
from ringyard.client.transport import Answer, Transport

T = TypeVar("T")


class RemoteLedger:
    def __init__(self, transport: Transport) -> None:
        self._call = transport.call

    async def identify(self) -> None:
        """A ledger gets its identity when it is first asked for it."""
        (await self._call("GET", "cluster")).unwrap()

    async def start(self) -> Start:
        return _as(Start, await self._call("GET", "ledger"))

    async def page(self, cursor: str | None) -> Page:
        return _as(Page, await self._call("GET", "ledger", "records", query={"cursor": cursor}))

    async def changes(self, question: CatchUp) -> Changes:
        return _as(Changes, await self._call("POST", "ledger", "changes", body=question))

    async def repair(self, repair: Repair) -> Repaired:
        return _as(Repaired, await self._call("POST", "ledger", "repairs", body=repair))

    async def begin(self, begin: Begin) -> Progress:
        return _as(Progress, await self._call("PUT", "ledger", "restore", body=begin))

    async def write(self, part: Part) -> Progress:
        return _as(Progress, await self._call("POST", "ledger", "restore", body=part))

    async def abandon(self) -> Progress:
        return _as(Progress, await self._call("DELETE", "ledger", "restore"))


def _as(kind: type[T], answer: Answer) -> T:
    try:
        return msgspec.convert(answer.unwrap(), kind)
    except msgspec.ValidationError as error:
        raise RingyardError(f"the cluster's reply is not understood ({error}); use the cluster's own release") from None
