"""Commit what a pass has planned."""

import asyncio
import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import structs

from coordinator.amendments import Amendment, Amendments
from coordinator.context import CALL_SECONDS, Context
from coordinator.events.follower import hurry_listeners
from coordinator.office.quotas import Allowance
from coordinator.office.scene import Finding
from coordinator.office.service import Office
from coordinator.queue.signals import publish_rules
from coordinator.shared_ledger import Shared
from ring.errors import Fault, Unavailable
from ring.hashring import Ring
from scheduler.decisions import Guard
from scheduler.draft import Draft
from scheduler.errors import NoFit
from scheduler.hosts import Host
from scheduler.records import Reservation
from scheduler.requests import RequestRecord

_STARTS_TOGETHER = 50
_GRANTS_TOGETHER = 4


class Opening(NamedTuple):
    """One waiter's start, after the evictions that it needs."""

    amendments: list[Amendment]
    finding: Finding

    @property
    def record(self) -> RequestRecord:
        assert self.amendments[-1].new
        return self.amendments[-1].new


class Starter:
    def __init__(self, context: Context, office: Office, amendments: Amendments) -> None:
        self._context = context
        self._office = office
        self._amendments = amendments

    async def commit(
        self, ring: Ring, openings: Sequence[Opening], config: int, reservation: Reservation | None, *, singly: bool
    ) -> dict[str, Fault]:
        """Returns why each one failed that did, by key. `config` is the one that the plan went by."""

        def reserve(draft: Draft) -> None:
            if draft.rules.reservation != reservation:
                draft.change_rules(structs.replace(draft.rules, reservation=reservation))

        shard, batches = self._context.shard, list(self._batches(openings, singly))
        before = shard.slice.rules.reservation
        # With the starts, or after them. Before them, it would leave their room open to others.
        along = reserve if len(batches) == 1 else None
        faults = await asyncio.gather(*(self._try(ring, batch, config, along) for batch in batches))
        if before != reservation and (along is None or any(faults)):
            with contextlib.suppress(Unavailable):  # The queue sees the difference, and makes another round.
                await shard.submit(reserve, ring.epoch)
        if reservation and not before:
            publish_rules(self._context)
        if openings:
            hurry_listeners(self._context)
        return {each.record.spec.key: f for batch, f in zip(batches, faults, strict=True) if f for each in batch}

    def _batches(self, openings: Sequence[Opening], singly: bool) -> Iterator[list[Opening]]:
        """Small starts share a transaction, or each would wait for the last one's hold on the same host."""
        together: list[Opening] = []
        for opening in openings:
            record = opening.record
            small = len(record.grants) <= _GRANTS_TOGETHER and len(record.spec.annotations) < 1_000
            if singly or not (small and record.spec.plain and opening.amendments[0].old) or self._own_turn(opening):
                yield [opening]
                continue
            together.append(opening)
            if len(together) == _STARTS_TOGETHER:
                yield together
                together = []
        if together:
            yield together

    def _own_turn(self, opening: Opening) -> bool:
        return len(opening.amendments) > 1 or Allowance(self._context, self._office, opening.record.spec.tenant).capped

    async def _try(self, ring: Ring, batch: Sequence[Opening], config: int, along: Guard | None) -> Fault | None:
        spec = batch[0].record.spec
        allowance = Allowance(self._context, self._office, spec.tenant)

        async def check(hosts: Mapping[str, Host], shared: Shared) -> None:
            batch[0].finding.check(spec, hosts, shared)
            await allowance.require_grants(spec, batch[0].finding.grants, hosts)

        def guard(draft: Draft) -> None:
            if draft.rules.config != config:
                raise NoFit("a quota or a policy has changed")
            if along:
                along(draft)

        amendments = [amendment for opening in batch for amendment in opening.amendments]
        try:
            async with asyncio.timeout(CALL_SECONDS):
                await self._amendments.apply(ring, amendments, check=check, guard=guard, alone=allowance.capped)
        except TimeoutError:
            return Unavailable("a replica or the store is slow")
        except Fault as fault:
            return fault
        return None
