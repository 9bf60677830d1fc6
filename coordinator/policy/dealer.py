"""Send a scored request to the shard with the best host, without the coordinator.

Every owner is polled for its best room. An *exact* deal goes by a poll that began after the request came, and carries
a floor: the best that any other shard offered. If a rival has left the shard with less, the request comes back. That
costs too much in a lasting crowd, whose requests therefore share older polls, and have no floor.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from msgspec import Struct, structs

from coordinator.context import Context
from coordinator.policy.judge import Judge
from ring.errors import Fault, RingMoved
from ring.hashring import Ring
from ring.link import Method
from scheduler import fit
from scheduler.bars import bars
from scheduler.policy.ladder import RUNGS, Ladder
from scheduler.policy.ranking import Rung, rungs
from scheduler.policy.rules import fingerprint
from scheduler.requests import RequestRecord, RequestSpec
from scheduler.screening import Screening
from scheduler.serving import with_serving

_EXACT_DEALS, _MEMORY_SECONDS = 200, 4.0
"""So many overlapping deals in a burst are exact, or a quarter as many each second for good."""
_CROWD_SECONDS = 0.05
"""How long after two requests overlapped a third still counts as one of a crowd."""
_RENEW_DEALS, _RENEW_SECONDS, _STALE_SECONDS = 128, 0.3, 0.5
_DEALS = 12
_SILENCE_SECONDS = 2.0
_MOST_KINDS = 256


class Poll(Struct, frozen=True, array_like=True):
    epoch: int
    spec: RequestSpec
    screening: Screening
    in_line: bool
    """Whether to answer only after the calls that came before."""


class Offered(Struct, frozen=True, array_like=True):
    rungs: list[Rung]


POLL = Method("policy_poll", Poll, Offered)


@dataclass(slots=True)
class _Kind:
    """Requests that rank the same hosts in the same way."""

    ladder: Ladder | None = None
    polled_at: float = 0.0
    begun: int = 0
    answered: int = 0
    """The numbers of the latest poll, and of the one that gave the ladder."""
    polling: asyncio.Task[None] | None = None
    failure: RingMoved | None = None


TryShard = Callable[[str, Screening], Awaitable[RequestRecord | None]]


class Dealer:
    def __init__(self, context: Context, judge: Judge) -> None:
        self.polls = 0
        self._context = context
        self._judge = judge
        self._kinds: dict[bytes, _Kind] = {}
        self._latest: tuple[object, _Kind] | None = None
        self._open = 0
        self._crowded_until = 0.0
        self._recent_deals = self._dealt_at = 0.0
        context.link.serve(POLL, self._offer)

    async def place(
        self, ring: Ring, spec: RequestSpec, screening: Screening, order: list[str], try_shard: TryShard
    ) -> RequestRecord | None:
        """For a request of one member. None if no shard alone has the best room for it."""
        kind, count = self._kind(ring, spec, screening), spec.members[0].count
        self._open += 1
        try:
            for number in range(1, _DEALS + 1):
                now = self._context.world.now()
                exact = self._count_deal(now)
                if now - kind.polled_at > _STALE_SECONDS:
                    kind.ladder = None
                ladder = kind.ladder
                if exact or number > 1 or ladder is None or ladder.spent:
                    ladder = await self._await_ladder(kind, ring, spec, screening, anew=exact or number > 1)
                if kind.polling is None and (ladder.dealt >= _RENEW_DEALS or now - kind.polled_at > _RENEW_SECONDS):
                    self._start_poll(kind, ring, Poll(ring.epoch, spec, screening, False))
                if (shard := ladder.deal(count, order)) is None:
                    break
                floor = ladder.best_beside(shard) if exact and number < _DEALS else ()
                if record := await try_shard(shard, structs.replace(screening, floor=floor) if floor else screening):
                    return record
            return None
        finally:
            self._open -= 1
            if self._open:
                self._crowded_until = self._context.world.now() + _CROWD_SECONDS

    def _count_deal(self, now: float) -> bool:
        """Whether it is to be exact."""
        if self._open == 1 and now >= self._crowded_until:
            return True
        faded = self._recent_deals * math.exp(min(self._dealt_at - now, 0) / _MEMORY_SECONDS)
        self._recent_deals, self._dealt_at = min(faded + 1, 2 * _EXACT_DEALS), now
        return self._recent_deals <= _EXACT_DEALS

    async def _await_ladder(
        self, kind: _Kind, ring: Ring, spec: RequestSpec, screening: Screening, *, anew: bool
    ) -> Ladder:
        wanted = kind.begun + 1 if anew else 0
        while kind.ladder is None or kind.ladder.spent or kind.answered < wanted:
            await asyncio.shield(kind.polling or self._start_poll(kind, ring, Poll(ring.epoch, spec, screening, True)))
            if kind.failure:
                raise type(kind.failure)(kind.failure.detail)
        return kind.ladder

    def _kind(self, ring: Ring, spec: RequestSpec, screening: Screening) -> _Kind:
        in_force = self._judge.in_force
        in_force.require(screening)
        member = spec.members[0]
        if self._latest and self._latest[0] == (ring, screening, member):
            return self._latest[1]
        entries = in_force.rulebook.entries
        rules = (entries[step.policy].rule for step in screening.steps if step.kind != "plugin")
        inputs = [rule.request_inputs(spec) for rule in rules if rule.reads_request]
        key = fingerprint((ring.epoch, member.resources, member.where, member.cells, screening, inputs))
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[key] = _Kind()
        self._latest = None if inputs else ((ring, screening, member), self._kinds[key])
        return self._kinds[key]

    def _start_poll(self, kind: _Kind, ring: Ring, poll: Poll) -> asyncio.Task[None]:
        self.polls += 1
        kind.polling = self._context.tasks.start(self._poll(kind, ring, poll))
        return kind.polling

    async def _poll(self, kind: _Kind, ring: Ring, poll: Poll) -> None:
        kind.begun += 1
        try:
            answers = await asyncio.gather(*(self._ask(shard, poll) for shard in ring.members))
        finally:
            kind.polling = None
        kind.answered, kind.polled_at = kind.begun, self._context.world.now()
        kind.failure = next((answer for answer in answers if isinstance(answer, RingMoved)), None)
        offers = {shard: each for shard, each in zip(ring.members, answers, strict=True) if isinstance(each, list)}
        kind.ladder = None if kind.failure else Ladder(offers)

    async def _ask(self, shard: str, poll: Poll) -> list[Rung] | RingMoved:
        """A score is a wish, so a silent shard only misses its chance."""
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return (await self._context.link.call(shard, POLL, poll)).rungs
        except RingMoved as moved:
            return moved
        except (Fault, TimeoutError):
            return []

    async def _offer(self, poll: Poll) -> Offered:
        shard = self._context.shard
        agreed = self._judge.in_force.agrees_with(poll.screening)
        if agreed and shard.ready and not poll.in_line:
            return self._best_room(poll, None)
        await shard.slice.holds.wait_for_present(only_freeing=True)
        # If the policies differ, the fence shows whose are the older.
        return await shard.submit(partial(self._best_room, poll), poll.epoch, fenced=not agreed)

    def _best_room(self, poll: Poll, _draft: object) -> Offered:
        owned, member = self._context.shard.slice, poll.spec.members[0]
        sieve = self._judge.sieve(poll.spec, poll.screening)
        assert sieve
        needs = bars(owned.table, owned.rules.binding(poll.spec, self._context.world.wall_time()))
        needs = with_serving(needs, owned.table, poll.spec.tenant, member)
        hosts = sieve.narrowed(0, fit.fitting(owned.table, member, needs)) & ~owned.table.mask_of(owned.holds.held)
        return Offered(rungs(fit.slots(owned.table, member, hosts), sieve.scores, RUNGS))
