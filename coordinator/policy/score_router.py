"""The score router: it sends a scored request to the shard with the best host, without the coordinator.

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
from coordinator.policy.evaluator import HostEvaluator
from ring.errors import Fault, RingMoved
from ring.hashring import Ring
from ring.link import Method
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.placement import fit
from scheduler.placement.admission import with_admission
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.ranking import ScoreLevel, levels
from scheduler.policy.best_scores import LEVELS, BestScores
from scheduler.policy.rules import fingerprint
from scheduler.shard.reservations import reservation_mask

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
    policy_result: PolicyResult
    in_line: bool
    """Whether to answer only after the calls that came before."""


class Offered(Struct, frozen=True, array_like=True):
    levels: list[ScoreLevel]


POLL = Method("policy_poll", Poll, Offered)


@dataclass(slots=True)
class _Kind:
    """Requests that rank the same hosts in the same way."""

    best_scores: BestScores | None = None
    polled_at: float = 0.0
    begun: int = 0
    answered: int = 0
    """The numbers of the latest poll, and of the one that gave the best-score summary."""
    polling: asyncio.Task[None] | None = None
    failure: RingMoved | None = None


TryShard = Callable[[str, PolicyResult], Awaitable[RequestRecord | None]]


class ScoreRouter:
    """Picks the shard for a scored request from the shards' best-score summaries."""

    def __init__(self, context: Context, judge: HostEvaluator) -> None:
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
        self, ring: Ring, spec: RequestSpec, policy_result: PolicyResult, order: list[str], try_shard: TryShard
    ) -> RequestRecord | None:
        """For a request of one member. None if no shard alone has the best room for it."""
        kind, count = self._kind(ring, spec, policy_result), spec.members[0].count
        self._open += 1
        try:
            for number in range(1, _DEALS + 1):
                now = self._context.world.now()
                exact = self._count_deal(now)
                if now - kind.polled_at > _STALE_SECONDS:
                    kind.best_scores = None
                best_scores = kind.best_scores
                if exact or number > 1 or best_scores is None or best_scores.spent:
                    best_scores = await self._await_best_scores(
                        kind, ring, spec, policy_result, anew=exact or number > 1
                    )
                if kind.polling is None and (
                    best_scores.dealt >= _RENEW_DEALS or now - kind.polled_at > _RENEW_SECONDS
                ):
                    self._start_poll(kind, ring, Poll(ring.epoch, spec, policy_result, False))
                if (shard := best_scores.deal(count, order)) is None:
                    break
                floor = best_scores.best_beside(shard) if exact and number < _DEALS else ()
                if record := await try_shard(
                    shard, structs.replace(policy_result, floor=floor) if floor else policy_result
                ):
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

    async def _await_best_scores(
        self, kind: _Kind, ring: Ring, spec: RequestSpec, policy_result: PolicyResult, *, anew: bool
    ) -> BestScores:
        wanted = kind.begun + 1 if anew else 0
        while kind.best_scores is None or kind.best_scores.spent or kind.answered < wanted:
            await asyncio.shield(
                kind.polling or self._start_poll(kind, ring, Poll(ring.epoch, spec, policy_result, True))
            )
            if kind.failure:
                raise type(kind.failure)(kind.failure.detail)
        return kind.best_scores

    def _kind(self, ring: Ring, spec: RequestSpec, policy_result: PolicyResult) -> _Kind:
        in_force = self._judge.in_force
        in_force.require(policy_result)
        member = spec.members[0]
        if self._latest and self._latest[0] == (ring, policy_result, member):
            return self._latest[1]
        entries = in_force.rulebook.entries
        rules = (entries[step.policy].rule for step in policy_result.steps if step.kind != "plugin")
        inputs = [rule.request_inputs(spec) for rule in rules if rule.reads_request]
        key = fingerprint((ring.epoch, member.resources, member.where, member.cells, policy_result, inputs))
        if key not in self._kinds:
            if len(self._kinds) >= _MOST_KINDS:
                del self._kinds[next(iter(self._kinds))]
            self._kinds[key] = _Kind()
        self._latest = None if inputs else ((ring, policy_result, member), self._kinds[key])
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
        kind.best_scores = None if kind.failure else BestScores(offers)

    async def _ask(self, shard: str, poll: Poll) -> list[ScoreLevel] | RingMoved:
        """A score is a wish, so a silent shard only misses its chance."""
        try:
            async with asyncio.timeout(_SILENCE_SECONDS):
                return (await self._context.link.call(shard, POLL, poll)).levels
        except RingMoved as moved:
            return moved
        except (Fault, TimeoutError):
            return []

    async def _offer(self, poll: Poll) -> Offered:
        shard = self._context.shard
        agreed = self._judge.in_force.agrees_with(poll.policy_result)
        if agreed and shard.ready and not poll.in_line:
            return self._best_room(poll, None)
        await shard.slice.holds.wait_for_present(only_freeing=True)
        # If the policies differ, the fence shows whose are the older.
        return await shard.submit(partial(self._best_room, poll), poll.epoch, fenced=not agreed)

    def _best_room(self, poll: Poll, _draft: object) -> Offered:
        owned, member = self._context.shard.slice, poll.spec.members[0]
        policy_mask = self._judge.policy_mask(poll.spec, poll.policy_result)
        assert policy_mask
        feasibility = reservation_mask(owned.table, owned.rules.binding(poll.spec, self._context.world.wall_time()))
        feasibility = with_admission(feasibility, owned.table, poll.spec, member)
        hosts = policy_mask.narrowed(0, fit.fitting(owned.table, member, feasibility)) & ~owned.table.mask_of(
            owned.holds.held
        )
        return Offered(levels(fit.slots(owned.table, member, hosts), policy_mask.scores, LEVELS))
