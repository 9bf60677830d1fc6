"""What the chain asks of every owner: its eligible hosts, and its rules' answers."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import numpy as np
from msgspec import Struct

from coordinator.context import Context
from coordinator.policy.judge import Judge
from ring.errors import Unreachable
from ring.hashring import Ring
from ring.link import Method
from scheduler import fit
from scheduler.draft import Draft
from scheduler.fit import NO_NEEDS, Tally
from scheduler.labels import Mask
from scheduler.requests import RequestSpec
from scheduler.screening import UNSCORED, Screening, Step
from scheduler.table import HostTable

T = TypeVar("T")


class Inquiry(Struct, frozen=True, array_like=True):
    epoch: int
    spec: RequestSpec
    screening: Screening
    member: int = 0
    occupied: bool = False
    uncordoned: tuple[str, ...] = ()


class Eligible(Struct, frozen=True, array_like=True):
    hosts: list[str]
    slots: int


class Answers(Struct, frozen=True, array_like=True):
    hosts: list[str]
    scores: list[float]


ELIGIBLE = Method("policy_eligible", Inquiry, Eligible)
TALLY = Method("policy_tally", Inquiry, Tally)
ANSWERS = Method("policy_answers", Inquiry, Answers)


class Inquiries:
    def __init__(self, context: Context, judge: Judge) -> None:
        self._context = context
        self._judge = judge
        context.link.serve(ELIGIBLE, partial(self._answer, self._eligible))
        context.link.serve(TALLY, partial(self._answer, self._tally))
        context.link.serve(ANSWERS, partial(self._answer, self._answers))

    async def eligible(self, ring: Ring, inquiry: Inquiry) -> Eligible:
        """The hosts that pass and have room for the member; or would have if they were empty, if `occupied`."""
        parts = await self._ask(ring, ELIGIBLE, inquiry)
        return Eligible(sorted(host for part in parts for host in part.hosts), sum(part.slots for part in parts))

    async def reasons(self, ring: Ring, spec: RequestSpec, screening: Screening) -> dict[str, int]:
        return fit.total(await self._ask(ring, TALLY, Inquiry(ring.epoch, spec, screening))).reasons

    async def filled_in(self, ring: Ring, spec: RequestSpec, config: int, step: Step) -> Step:
        """A filter or a score with its answers, for a table that is not an owner's."""
        parts = await self._ask(ring, ANSWERS, Inquiry(ring.epoch, spec, Screening(config, (step,))))
        hosts = tuple(host for part in parts for host in part.hosts)
        return Step(step.policy, step.kind, hosts, tuple(score for part in parts for score in part.scores))

    async def _ask(self, ring: Ring, method: Method[Inquiry, T], inquiry: Inquiry) -> list[T]:
        answers, silence = await self._context.ask_all(ring.members, method, inquiry)
        if silence:
            raise Unreachable(silence.detail)  # These calls write nothing.
        return list(answers.values())

    async def _answer(self, decide: Callable[[Inquiry, Draft], T], inquiry: Inquiry) -> T:
        shard = self._context.shard
        await shard.slice.holds.wait_for_present(only_freeing=True)
        return await shard.submit(partial(decide, inquiry), inquiry.epoch)

    def _eligible(self, inquiry: Inquiry, draft: Draft) -> Eligible:
        table, member = draft.table, inquiry.spec.members[inquiry.member]
        ready = table.ready | table.mask_of(inquiry.uncordoned)
        hosts = (
            fit.possible(table, member) & ready
            if inquiry.occupied
            else fit.fitting(table, member, fit.Needs(ready=ready))
        )
        if sieve := self._judge.sieve(inquiry.spec, inquiry.screening):
            hosts = sieve.narrowed(inquiry.member, hosts)
        return Eligible(_names(table, hosts), int(fit.slots(table, member, hosts).sum()))

    def _tally(self, inquiry: Inquiry, draft: Draft) -> Tally:
        sieve = self._judge.sieve(inquiry.spec, inquiry.screening)
        return fit.tally(draft.table, inquiry.spec.members[0], sieve.needs(0) if sieve else NO_NEEDS)

    def _answers(self, inquiry: Inquiry, draft: Draft) -> Answers:
        table, sieve = draft.table, self._judge.sieve(inquiry.spec, inquiry.screening)
        assert sieve
        if not sieve.scores:
            return Answers(_names(table, sieve.narrowed(0, table.present)), [])
        scored = table.present & (sieve.scores[0] != UNSCORED)
        return Answers(_names(table, scored), sieve.scores[0][scored].tolist())


def _names(table: HostTable, hosts: Mask) -> list[str]:
    return [table.names[row] for row in np.flatnonzero(hosts).tolist()]
