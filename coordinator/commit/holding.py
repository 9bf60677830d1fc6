"""The holder's side of a hold: borrow hosts from their owners, write their usage, and report back.

Invariant: owners are asked in ring order, and each grants all of its hosts or none, so holders cannot deadlock.
"""

from collections.abc import Iterable, Mapping, Sequence

from coordinator import calls
from coordinator.context import Context
from ring.errors import RingMoved, Unavailable, Unreachable
from ring.hashring import Ring
from scheduler.model.booking import usage_allowance
from scheduler.model.hosts import Host, HostRecord, Usage
from scheduler.model.records import usage_path
from scheduler.shard.lending import HoldRequest
from scheduler.shard.rows import Row
from scheduler.shard.slice import Settlement

HOLD_SECONDS = 5.0


class Holding:
    """The holds that this replica takes on other shards' hosts."""

    def __init__(self, context: Context, ring: Ring, *, frees: bool = False, seconds: float = HOLD_SECONDS) -> None:
        self.id = context.world.token()
        self.hosts: dict[str, Host] = {}
        """As they were granted."""
        self.in_doubt = False
        """While a write may be under way."""
        self._context = context
        self._ring = ring
        self._frees = frees
        self._seconds = seconds
        self._asked: dict[str, Sequence[str]] = {}
        self._rows: dict[str, Row[Usage]] = {}
        self._refused: dict[str, Unreachable] = {}
        """By host."""

    def __enter__(self) -> "Holding":
        return self

    def __exit__(self, *_: object) -> None:
        if self.in_doubt:
            return  # The holds lapse, which makes each owner find out for itself.
        for owner, names in self._asked.items():
            rows = {name: self._rows[name] for name in names if name in self._rows}
            written = {name: (row.value, row.version) for name, row in rows.items() if row.value and row.version}
            settlement = Settlement(self.id, written, any(row.stale for row in rows.values()))
            if owner == self._context.name:
                self._context.shard.settle(settlement)
            else:
                self._context.link.notify(owner, calls.SETTLE, settlement)

    @property
    def conflicted(self) -> bool:
        return any(row.stale for row in self._rows.values())

    async def take(self, names: Iterable[str]) -> None:
        for owner, owned in self._ring.by_owner(names).items():
            await self._take_from(owner, owned)

    async def take_what_answers(self, names: Iterable[str]) -> None:
        """An owner that does not answer fails only the plans that need its hosts."""
        for owner, owned in self._ring.by_owner(names).items():
            try:
                await self._take_from(owner, owned)
            except RingMoved:
                raise
            except Unreachable as error:
                self._refused |= dict.fromkeys(owned, error)

    def rows_of(self, names: Sequence[str]) -> Mapping[str, tuple[HostRecord, Row[Usage]]]:
        """Those of the hosts that exist. Raises `Unreachable` if an owner did not answer."""
        for name in names:
            if name in self._refused:
                raise Unreachable(self._refused[name].detail)
            if name not in self._rows and (host := self.hosts.get(name)):
                size = usage_allowance(host.spec, host.usage)
                self._rows[name] = Row(usage_path(host.record.key), host.usage, host.version, size)
        return {name: (self.hosts[name].record, self._rows[name]) for name in names if name in self._rows}

    async def _take_from(self, owner: str, names: Sequence[str]) -> None:
        self._asked[owner] = names
        request = HoldRequest(self._ring.epoch, self.id, list(names), self._frees, self._seconds)
        try:
            answer = await self._context.link.call(owner, calls.HOLD, request)
        except Unreachable:
            raise
        except Unavailable as error:  # A hold writes nothing.
            raise Unreachable(error.detail) from error
        self.hosts |= {host.name: host for host in answer.hosts}
