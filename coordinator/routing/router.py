"""The router: takes a request from the replica that received it to one outcome, however often it is sent or tried."""

from functools import partial
from typing import NamedTuple

from coordinator import calls
from coordinator.context import CALL_SECONDS, Context, IsOpen
from coordinator.job_calls import ENTER_DEPENDENT, ENTER_UNIT, Awaited, Dependent
from coordinator.policy.chain import Chain
from coordinator.queue_signals import ENTER, RecentEntries, announce, queue_may_help
from coordinator.routing.hints import RefusalHints
from coordinator.routing.placing import Placer, Submission
from coordinator.routing.shard_picker import ShardPicker
from ring.errors import Fault, GaveUp, Unavailable
from ring.fairness import FairSlots
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.model.errors import (
    Busy,
    Conflicted,
    GroupConflict,
    IdConflict,
    Invalid,
    NeverFits,
    NoFit,
    Refusal,
    TooLarge,
    Undecided,
)
from scheduler.model.jobs import SUCCEEDED
from scheduler.model.records import Claim, live_request
from scheduler.model.requests import RequestRecord, RequestSpec, request_key
from scheduler.placement.policy_result import PoliciesChanged
from scheduler.placement.small_sets import suits_a_shard

_MEMBERS_AT_ONCE = 128
"""Of the sets that one replica is routing. Each member costs every shard and the leader time on its event loop."""


class Submitted(NamedTuple):
    record: RequestRecord
    created: bool


class Router:
    """The entry point for submissions. It claims the id, and retries until the outcome is known."""

    def __init__(self, context: Context, shard_picker: ShardPicker, hints: RefusalHints, chain: Chain) -> None:
        self._chain = chain
        self._placer = Placer(context, shard_picker, chain)
        self._hints = hints
        self._sets = FairSlots(_MEMBERS_AT_ONCE)
        self._context = context
        self._shard_picker = shard_picker
        self._recent = RecentEntries()

    async def submit(
        self,
        spec: RequestSpec,
        is_open: IsOpen,
        *,
        dry_run: bool = False,
        assume: calls.Assumptions = calls.NO_ASSUMPTIONS,
        asked: RequestSpec | None = None,
        submitted_by: str = "",
    ) -> Submitted:
        """Place or queue the request once, or return the one that already stands under its id.

        `asked` is the request as the client sent it, if `spec`, which is what gets booked, differs.
        """
        context = self._context
        now = await context.stamp()
        uid = f"{int(now * 1000):011x}{context.world.token()}"
        # Most ids are new, so the first attempt assumes as much, and saves a read.
        claim = Claim(context.shard.slice.rules.sweep)
        call = Submission(spec, uid, now, dry_run, is_open, claim, assume, asked, submitted_by)
        may_search = len(spec.members) > 1 or not spec.plain
        seconds = context.set_seconds if may_search else CALL_SECONDS
        seconds += self._chain.in_force.rulebook.plugin_seconds
        self._shard_picker.open_calls += 1
        try:
            if len(spec.members) == 1:
                return await context.persist(partial(self._submit, call), seconds)
            weight = min(len(spec.members), _MEMBERS_AT_ONCE // 2)
            async with self._sets.take(spec.tenant, CALL_SECONDS, weight) as taken:
                if not taken:
                    raise Busy(f"too many sets of the tenant {spec.tenant} are ahead of this one; nothing was changed")
                return await context.persist(partial(self._submit, call), seconds)
        finally:
            self._shard_picker.open_calls -= 1

    async def _submit(self, call: Submission, ring: Ring) -> Submitted:
        # A request that is sent again should not trouble a plug-in, nor wait for one.
        looks_first = call.dry_run or call.spec.after or self._chain.consults(call.spec)
        if looks_first and (standing := await self._standing(call)):
            return standing
        awaited = await _awaited_by(self._context, call.spec) if call.spec.after and not call.assume.ignore_id else ()
        if call.spec.needs_leader and not call.dry_run:
            await announce(self._context, call.spec)
        queue_first = not awaited and self._recent.expects(call.spec, self._context.world.now())
        if queue_first and (record := await self._direct(call, ring)):
            return Submitted(record, True)
        local = suits_a_shard(call.spec) and not call.assume.uncordoned
        # Kept over a new claim, so that meeting a tombstone costs no shard its turn.
        untried = self._shard_picker.order(call.spec, ring) if local else None
        while True:
            if not call.is_open():
                raise GaveUp("the client has gone")
            refusal: Fault | None = None
            try:
                if awaited and not call.dry_run:
                    return Submitted(await self._enter_as_dependent(call, ring, awaited), True)
                if call.spec.unit:
                    return Submitted(await self._enter_queue(call, ring), True)
                return Submitted(await self._placer.place(call, ring, untried), True)
            except Conflicted:
                pass
            except PoliciesChanged:
                await self._context.shard.barrier()
                raise
            except (Refusal, TooLarge, GroupConflict) as error:
                refusal = error
            # The room may have gone to another copy of this very request.
            if standing := await self._standing(call):
                return standing
            if isinstance(refusal, Refusal) and self._queue_may_help(call, refusal):
                try:
                    return Submitted(await self._enter_queue(call, ring), True)
                except Conflicted:
                    refusal = None
                except Undecided:
                    pass  # The queue makes no search for a caller, so the verdict of the one that was made stands.
                except (Refusal, TooLarge, Busy) as error:
                    refusal = error
                if standing := await self._standing(call):
                    return standing
            if refusal and (not call.in_doubt or await self._bury(call, ring)):
                raise (
                    await self._hints.added_to(refusal, call.spec, ring) if isinstance(refusal, NeverFits) else refusal
                )

    async def _standing(self, call: Submission) -> Submitted | None:
        """The request that has this id, if any; and if none, a new claim on the id."""
        node, claim = await self._context.look_up(call.spec.key)
        if not call.assume.ignore_id and (record := live_request(node)):
            # Unless the rival wrote under this very claim, the unanswered attempt may have stood in between.
            if call.in_doubt and record.uid != call.uid and claim != _after_one_write(call.claim):
                raise GaveUp("the request may have been placed and released since it was sent")
            if not (record.asked or record.spec).same_content(call.asked or call.spec):
                raise IdConflict(f"the id {call.spec.id} stands with other content; release it, or choose another id")
            return Submitted(record, record.uid == call.uid)
        if call.in_doubt and claim != call.claim:
            raise GaveUp("the request may have been placed and released since it was sent")
        if claim != call.claim and not call.is_open():  # It may have deleted the id since, to void this very call.
            raise GaveUp("the client has gone")
        call.claim = claim
        return None

    def _queue_may_help(self, call: Submission, refusal: Refusal) -> bool:
        owned, now = self._context.shard.slice, self._context.world.wall_time()
        apart = call.assume.uncordoned or call.spec.unit
        return not apart and queue_may_help(owned.rules, owned.config, call.spec, refusal, now, dry_run=call.dry_run)

    async def _direct(self, call: Submission, ring: Ring) -> RequestRecord | None:
        """Ask the queue before the shards. None if it stored nothing."""
        special = call.dry_run or call.in_doubt or call.spec.unit or self._chain.in_force.rulebook.entries
        if special or not call.is_open() or not self._context.link.reaches(ring.coordinator):
            return None
        try:
            return await self._enter_queue(call, ring, patient=False)
        except Conflicted:
            return None
        except (Refusal, NoFit, TooLarge, Busy, Unavailable):
            self._recent.forget(call.spec)
            return None

    async def _enter_queue(self, call: Submission, ring: Ring, *, patient: bool = True) -> RequestRecord:
        if call.consultation:
            await self._chain.hand_over(ring, call.consultation)
        attempt = calls.Attempt(ring.epoch, call.order(coordinated=True), patient, call.assume)
        method = ENTER_UNIT if call.spec.unit else ENTER
        try:
            record = (await self._context.link.call(ring.coordinator, method, attempt)).record
        except Unavailable as error:
            call.doubt(error)
            raise
        if not (call.dry_run or call.spec.unit):
            self._recent.note(record, self._context.world.now())
        return record

    async def _enter_as_dependent(self, call: Submission, ring: Ring, awaited: Awaited) -> RequestRecord:
        attempt = calls.Attempt(ring.epoch, call.order(coordinated=True), True, call.assume)
        try:
            entered = await self._context.link.call(ring.coordinator, ENTER_DEPENDENT, Dependent(attempt, awaited))
        except Unavailable as error:
            call.doubt(error)
            raise
        return entered.record

    async def _bury(self, call: Submission, ring: Ring) -> bool:
        """A refusal stores nothing, so first make sure that the unanswered attempt can never land."""
        release = calls.Release(ring.epoch, call.spec.key, call.claim, None)
        try:
            await self._context.link.call(self._context.name, calls.RELEASE, release)
        except Conflicted:
            return False
        return True


async def _awaited_by(context: Context, spec: RequestSpec) -> Awaited:
    """The id and uid of each request in its `after` that has yet to succeed. Raises `Invalid` if one is absent."""
    found = await gather_all(context.look_up(request_key(spec.tenant, id)) for id in spec.after)
    awaited = []
    for id, (node, _) in zip(spec.after, found, strict=True):
        if (record := live_request(node)) is None:
            raise Invalid(f"after: tenant {spec.tenant} has no request {id}; submit that one first")
        if record.state != SUCCEEDED:
            awaited.append((id, record.uid))
    return tuple(awaited)


def _after_one_write(claim: Claim) -> Claim:
    return Claim(claim.sweep, 0 if claim.version is None else claim.version + 1)
