"""The client's calls about the ledger's identity."""

from dataclasses import dataclass

from ringyard.client.core import AsyncCore
from ringyard.client.errors import RingyardError
from ringyard.client.replies import Document, read_reply
from ringyard.client.threads import BlockingCore, blocking


@dataclass(frozen=True, kw_only=True, slots=True)
class LedgerIdentity(Document):
    """Which ledger a cluster holds."""

    ledger: str
    incarnation: str
    """New after every restore."""
    accepted: tuple[str, ...] = ()
    """Other ledgers, whose workers and bridges may work under this one."""

    def require_successor_of(self, remembered: str) -> None:
        """Raises unless a worker or a bridge that remembers that id, or none, may work under this ledger."""
        if remembered not in ("", self.ledger, *self.accepted):
            raise RingyardError(
                f"the cluster holds the ledger {self.ledger}, not {remembered}, so nothing is stopped, removed or "
                f"registered. Restore a backup, or give up the old ledger's work: ringyard accept-ledger {remembered}"
            )


class AsyncLedgerCalls(AsyncCore):
    async def get_identity(self, host: str | None = None, /) -> LedgerIdentity:
        """An agent's token names its `host`, which need not exist."""
        return await self._fetch(LedgerIdentity, "GET", *(("hosts", host, "identity") if host else ("identity",)))

    async def accept_ledger(self, earlier: str, /) -> LedgerIdentity:
        """Let the workers and bridges of another ledger work under this one. They then stop the work that it lacks."""
        return read_reply(LedgerIdentity, (await self._transport.call("PUT", "identity", "accepted", earlier)).unwrap())

    async def pin_ledger(self, identity: LedgerIdentity, /) -> None:
        """From now on, calls fail with `other_ledger` once the ledger has been replaced or restored."""
        self._transport.incarnation = identity.incarnation


class LedgerCalls(BlockingCore):
    get_identity = blocking(AsyncLedgerCalls.get_identity)
    accept_ledger = blocking(AsyncLedgerCalls.accept_ledger)
    pin_ledger = blocking(AsyncLedgerCalls.pin_ledger)
