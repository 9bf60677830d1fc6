"""Rewrite or remove requests in one transaction, crediting what they had and debiting what they get."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import NamedTuple

from coordinator.context import Context
from coordinator.holding import Holding
from coordinator.shared_ledger import Shared, SharedLedger, pools_of
from ring import codec
from ring.hashring import Ring
from ring.store import Op, put_or_create
from scheduler.booking import book, rebook, unbook
from scheduler.decisions import Guard
from scheduler.errors import Conflicted, GroupConflict, NoFit
from scheduler.hosts import Host
from scheduler.records import TOMBSTONE, Claim, Entry, request_path
from scheduler.requests import RequestRecord

Check = Callable[[Mapping[str, Host], Shared], Awaitable[None]]
"""Raises to stop an amendment. It sees the held hosts, and the shared records once the credits are made."""


class Amendment(NamedTuple):
    key: str
    claim: Claim
    old: RequestRecord | None
    new: RequestRecord | None
    """None leaves a tombstone."""

    @property
    def rebooks(self) -> bool:
        old, new = self.old, self.new
        if old and new and old.debits and old.debits == new.debits:
            return old.spec.members != new.spec.members
        return any(record and record.debits for record in (old, new))

    def write(self, entry: Entry) -> Op:
        if self.new is None:
            entry.released.append(self.key)
        elif self.new.grants and not (self.old and self.old.grants):
            entry.placed.append(self.key)
        else:
            entry.changed.append(self.key)
            entry.became.append("" if self.old and self.old.state == self.new.state else self.new.state)
        data = TOMBSTONE if self.new is None else codec.encode(self.new)
        return put_or_create(request_path(self.key), data, self.claim.version)


class Amendments:
    def __init__(self, context: Context, ledger: SharedLedger) -> None:
        self._context = context
        self._ledger = ledger

    async def apply(
        self,
        ring: Ring,
        amendments: Sequence[Amendment],
        *,
        check: Check | None = None,
        guard: Guard | None = None,
        alone: bool = False,
    ) -> None:
        """Raises `Conflicted` if a record has changed since it was read, and `NoFit` if a debit does not fit.

        They are booked in order. From `check` to the commit, one that is `alone` has no rival on this replica.
        """
        booked = [each for each in amendments if each.rebooks]
        records = [record for each in booked for record in (each.old, each.new) if record and record.debits]
        sharing = [record for record in records if record.spec.shares_records]
        entry = Entry()
        ops = [each.write(entry) for each in amendments]
        with Holding(self._context, ring, frees=any(each.old and each.old.debits for each in booked)) as holding:
            await holding.take(dict.fromkeys(name for record in records for name in record.hosts))
            hosts = _rebooked(holding.hosts, booked)
            async with self._ledger.writing if sharing or alone else contextlib.nullcontext():
                pools = pools_of([grant for record in sharing for grant in record.debits])
                shared = await self._ledger.read(pools, *(record.spec for record in sharing)) if sharing else Shared()
                for each in booked:
                    _credit(shared, each.old)
                if check:
                    await check(holding.hosts, shared)
                for each in booked:
                    if each.new and each.new.debits and each.new.spec.shares_records:
                        shared.book(each.new.spec, each.new.debits, 1)
                usages = {name: host.usage for name, host in hosts.items() if host is not holding.hosts[name]}
                oldest = Claim(min(each.claim.sweep for each in amendments))
                await holding.commit([*ops, *shared.writes(entry)], usages, entry, oldest, guard)


def _rebooked(held: Mapping[str, Host], amendments: Sequence[Amendment]) -> dict[str, Host]:
    hosts = dict(held)
    for _, _, old, new in amendments:
        if old and old.debits:
            usages = rebook(hosts, old, new) if new and new.debits else unbook(hosts, old.spec, old.debits)
        else:
            assert new
            usages = book(hosts, new.spec, new.debits)
        hosts |= {name: Host(hosts[name].record, usage, hosts[name].version) for name, usage in usages.items()}
    return hosts


def _credit(shared: Shared, record: RequestRecord | None) -> None:
    if record and record.debits and record.spec.shares_records:
        try:
            shared.book(record.spec, record.debits, -1)
        except (NoFit, GroupConflict) as error:
            raise Conflicted("the request has been released, and its pool or group has gone") from error
