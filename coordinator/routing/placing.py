"""One attempt at a request: the policy chain, round-robin, kicks, a survey of all shards, the coordinator."""

import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from coordinator import calls
from coordinator.context import Context, IsOpen
from coordinator.policy.chain import Chain
from coordinator.policy.evaluation import Consultation
from coordinator.queue_signals import may_evict
from coordinator.routing.shard_picker import ShardPicker
from ring.errors import Fault, RingMoved, Unavailable, Unreachable
from ring.hashring import Ring
from ring.link import Method
from scheduler.model.errors import NeedsCoordinator, NoFit, NoRoom, TooLarge, Undecided
from scheduler.model.records import Claim
from scheduler.model.requests import RequestRecord, RequestSpec, Route
from scheduler.model.tenants import tenant_tree
from scheduler.placement.charges import as_written, depends_on_hosts
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.refusals import counted_refusal, whole_cluster
from scheduler.plan.plan import Ticket
from scheduler.shard.decisions import Order


@dataclass(slots=True)
class Submission:
    spec: RequestSpec
    uid: str
    submitted_at: float
    dry_run: bool
    is_open: IsOpen
    claim: Claim
    assume: calls.Assumptions
    asked: RequestSpec | None
    submitted_by: str = ""
    tried: list[str] = field(default_factory=list)
    in_doubt: bool = False
    """An attempt got no answer, so it may have landed or may yet. Every later one uses the same claim."""
    policy_result: PolicyResult | None = None
    consultation: Consultation | None = None
    ticket: Ticket | None = None
    heeds_wishes: bool = True
    spares_gpu_hosts: bool = False

    def order(self, *, coordinated: bool) -> Order:
        route = Route(tuple(self.tried), coordinated)
        return Order(
            self.spec,
            self.uid,
            self.submitted_at,
            self.claim,
            route,
            self.dry_run,
            self.asked,
            self.policy_result,
            self.ticket,
            self.heeds_wishes,
            self.spares_gpu_hosts,
            self.submitted_by,
        )

    def doubt(self, error: Unavailable) -> None:
        self.in_doubt |= not (self.dry_run or isinstance(error, Unreachable))


_TryShards = Callable[[Submission, Ring, list[str]], Awaitable[RequestRecord | None]]


class Placer:
    """Applies the policy chain to a request, and sends it to the shards or to the leader."""

    def __init__(self, context: Context, shard_picker: ShardPicker, chain: Chain) -> None:
        self._context = context
        self._shard_picker = shard_picker
        self._chain = chain

    async def place(self, call: Submission, ring: Ring, untried: list[str] | None) -> RequestRecord:
        """`untried` is None for a request that no shard can decide alone."""
        if not self._chain.in_force.rulebook.entries:
            call.policy_result = None
            return await self._place(call, ring, untried)
        consultation = call.consultation = call.consultation or self._consultation(call)
        call.policy_result = await self._chain.admit(ring, consultation)
        while True:
            try:
                return await self._place(call, ring, untried)
            except NoRoom:
                if not consultation.said:
                    raise
                # Others may have taken the hosts that a plug-in kept. Then it gets to choose again.
                before, call.policy_result = call.policy_result, await self._chain.admit(ring, consultation)
                if call.policy_result == before:
                    raise

    def _consultation(self, call: Submission) -> Consultation:
        spec, owned = call.spec, self._context.shard.slice
        may_displace = bool(spec.wait and not call.dry_run) or may_evict(owned.rules, owned.config, spec)
        return self._chain.consultation(
            spec, may_displace=may_displace, dry_run=call.dry_run, uncordoned=call.assume.uncordoned
        )

    async def _place(self, call: Submission, ring: Ring, untried: list[str] | None) -> RequestRecord:
        spec, ranked = call.spec, call.policy_result is not None and call.policy_result.ranks
        if untried is not None and (spec.plain or not ranked):
            try_shards = self._try_best if ranked else self._try_shards if spec.plain else self._try_in_turn
            if record := await self._within_quota(call, ring, untried, try_shards):
                return record
        if not call.dry_run:
            self._context.meter.count("escalation")
        try:
            return await self._send(call, ring, ring.coordinator, calls.COORDINATE, patient=True)
        except (Undecided, TooLarge):
            # Wishes must not cause a refusal, so a shard may do what it would do without them.
            if (spec.plain and not ranked) or not spec.plain_but_for_wishes or call.assume.uncordoned:
                raise
            call.heeds_wishes = False
            try:
                record = await self._within_quota(call, ring, [], self._try_shards)
            finally:
                call.heeds_wishes = True
            if record is None:
                raise
            return record

    async def _within_quota(
        self, call: Submission, ring: Ring, untried: list[str], attempt: _TryShards
    ) -> RequestRecord | None:
        """Try the shards, with a ticket if a quota or a guarantee limits the tenant."""
        spec = call.spec
        tree = tenant_tree(self._context.shard.slice.config)
        if not (limited := tree.limited(spec.tenant)):
            return await attempt(call, ring, untried)
        amounts = {counter: amount for counter, amount in as_written(tree, spec).items() if counter in limited}
        if depends_on_hosts(tree, spec) or (amounts and call.dry_run):
            return None
        if not amounts:
            return await attempt(call, ring, untried)
        link, unused = self._context.link, False
        try:
            request = calls.TicketRequest(ring.epoch, spec.tenant, spec.key, call.claim, amounts)
            call.ticket = ticket = await link.call(ring.coordinator, calls.TICKET, request)
        except Unavailable as error:  # A ticket writes nothing.
            raise error if isinstance(error, Unreachable) else Unreachable(error.detail) from None
        try:
            record = await attempt(call, ring, untried)
            unused = record is None
        except Fault:
            unused = True
            raise
        finally:
            call.ticket = None
            if unused and not call.in_doubt:
                self._context.tell(ring.coordinator, calls.RETURN_TICKET, calls.ReturnedTicket(ring.epoch, ticket))
        return record

    async def _try_in_turn(self, call: Submission, ring: Ring, untried: list[str]) -> RequestRecord | None:
        with contextlib.suppress(TooLarge, NeedsCoordinator):
            return await self._take_turns(call, ring, untried)
        return None

    async def _take_turns(self, call: Submission, ring: Ring, untried: list[str]) -> RequestRecord | None:
        for shard in self._shard_picker.sparing_gpu_hosts(call.spec, untried):
            call.spares_gpu_hosts = True
            try:
                if record := await self._try_shard(call, ring, shard, patient=False):
                    return record
            finally:
                call.spares_gpu_hosts = False
        while untried:
            if record := await self._try_shard(call, ring, untried[0], patient=False):
                return record
            del untried[0]
        return None

    async def _try_best(self, call: Submission, ring: Ring, turn: list[str]) -> RequestRecord | None:
        """For a request with scores. None means that its best hosts may lie in several shards."""
        policy_result = call.policy_result
        assert policy_result
        if len(call.spec.members) > 1:
            return None
        if len(turn) < len(ring.members):  # A digest may lag, and the offers will show who has room.
            turn = [*turn, *(shard for shard in ring.members if shard not in turn)]

        async def try_shard(shard: str, with_floor: PolicyResult) -> RequestRecord | None:
            call.policy_result = with_floor
            try:
                return await self._try_shard(call, ring, shard, patient=False)
            finally:
                call.policy_result = policy_result

        try:
            if record := await self._chain.score_router.place(ring, call.spec, policy_result, turn, try_shard):
                return record
        except (TooLarge, NeedsCoordinator):
            pass
        return await self._try_shards(call, ring, []) if call.spec.instances == 1 else None

    async def _try_shards(self, call: Submission, ring: Ring, untried: list[str]) -> RequestRecord | None:
        # After `TooLarge`, the whole cluster may still hold it on fewer hosts than that shard could.
        try:
            return await self._take_turns(call, ring, untried) or await self._try_by_survey(call, ring)
        except (TooLarge, NeedsCoordinator):
            return None

    async def _try_by_survey(self, call: Submission, ring: Ring) -> RequestRecord | None:
        """Digests lag, so ask the owners. None means that it takes the coordinator."""
        spec = call.spec
        inquiry = calls.Inquiry(
            ring.epoch, spec, placement_context=PlacementContext(policy_result=call.policy_result or PolicyResult())
        )
        while True:
            surveys, silence = await self._context.ask_all(ring.members, calls.SURVEY, inquiry)
            if silence and not surveys:
                raise silence
            if refusal := counted_refusal(spec, whole_cluster(survey.tallies for survey in surveys.values())):
                raise silence or refusal
            able = [shard for shard, survey in surveys.items() if not counted_refusal(spec, survey.tallies)]
            for shard in self._shard_picker.rotated(able):
                if record := await self._try_shard(call, ring, shard, patient=True):
                    return record
            # For one member the survey is exact, so its room has just gone to someone else.
            if not able or len(spec.members) > 1:
                return None

    async def _try_shard(self, call: Submission, ring: Ring, shard: str, *, patient: bool) -> RequestRecord | None:
        if shard in call.tried:
            call.tried.remove(shard)
        call.tried.append(shard)
        try:
            return await self._send(call, ring, shard, calls.PLACE, patient=patient)
        except NoFit:
            if not call.dry_run:
                self._context.meter.count("kick")
            return None
        except Unavailable as error:
            if patient or isinstance(error, RingMoved):
                raise
            return None

    async def _send(
        self, call: Submission, ring: Ring, peer: str, method: Method[calls.Attempt, calls.Granted], *, patient: bool
    ) -> RequestRecord:
        order = call.order(coordinated=method is calls.COORDINATE)
        try:
            granted = await self._context.link.call(
                peer, method, calls.Attempt(ring.epoch, order, patient, call.assume)
            )
        except Unavailable as error:
            call.doubt(error)
            raise
        return order.record(granted.grants)
