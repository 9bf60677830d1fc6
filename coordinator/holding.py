"""The holder's side of a hold: borrow hosts from their owners, commit one transaction, report back.

Owners are always asked in ring order, and each grants all of its hosts or none, so holders cannot deadlock.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from coordinator import calls
from coordinator.context import Context
from ring.errors import Unavailable, Unreachable
from ring.hashring import Ring
from ring.store import Op
from scheduler import decisions
from scheduler.draft import usage_op
from scheduler.errors import Conflicted, NoFit, TooLarge
from scheduler.hosts import Host, Usage
from scheduler.lending import HoldRequest
from scheduler.records import Claim, Entry
from scheduler.slice import Settlement

HOLD_SECONDS = 5.0


class Holding:
    def __init__(self, context: Context, ring: Ring, *, frees: bool = False, seconds: float = HOLD_SECONDS) -> None:
        self.id = context.world.token()
        self.hosts: dict[str, Host] = {}
        self.by_owner: Mapping[str, Sequence[str]] = {}
        self._context = context
        self._ring = ring
        self._frees = frees
        self._seconds = seconds
        self._asked: list[str] = []
        self._written: Mapping[str, Usage] = {}
        self._conflicted = False
        self._in_doubt = False

    def __enter__(self) -> "Holding":
        return self

    def __exit__(self, *_: object) -> None:
        if self._in_doubt:
            return  # The holds lapse, which makes each owner find out for itself.
        for owner in self._asked:
            names = [name for name in self.by_owner[owner] if name in self._written]
            written = {name: (self._written[name], self.hosts[name].version + 1) for name in names}
            settlement = Settlement(self.id, written, self._conflicted)
            if owner == self._context.name:
                self._context.shard.settle(settlement)
            else:
                self._context.link.notify(owner, calls.SETTLE, settlement)

    async def take(self, names: Iterable[str]) -> None:
        self.by_owner = self._ring.by_owner(names)
        for owner, owned in self.by_owner.items():
            self._asked.append(owner)
            request = HoldRequest(self._ring.epoch, self.id, list(owned), self._frees, self._seconds)
            try:
                answer = await self._context.link.call(owner, calls.HOLD, request)
            except Unreachable:
                raise
            except Unavailable as error:  # A hold writes nothing.
                raise Unreachable(error.detail) from error
            self.hosts |= {host.name: host for host in answer.hosts}

    async def commit(
        self,
        ops: Sequence[Op],
        usages: Mapping[str, Usage],
        entry: Entry,
        claim: Claim,
        guard: decisions.Guard | None = None,
    ) -> None:
        all_ops = [*ops, *(usage_op(self.hosts[name], usage) for name, usage in usages.items())]
        self._in_doubt = True
        try:
            await self._context.shard.submit(
                partial(decisions.write, ops=all_ops, entry=entry, claim=claim, guard=guard), self._ring.epoch
            )
        except (Conflicted, NoFit, TooLarge, Unreachable) as error:
            self._in_doubt, self._conflicted = False, isinstance(error, Conflicted)
            raise
        self._in_doubt, self._written = False, usages
