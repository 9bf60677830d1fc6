"""Edits of a live request: scaling a member, and changing its priority and time limits."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct, structs

from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import holder, require_placed
from coordinator.context import Context
from coordinator.jobs.progress import with_reports
from coordinator.leader.state import LeaderState
from coordinator.policy.chain import Chain
from coordinator.policy.evaluation import permit_growth
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.preemption import choose_victims
from coordinator.queue_signals import Entered, announce, offer, offer_room_of
from ring.errors import Unreachable
from ring.hashring import Ring
from ring.link import Method
from scheduler.model.edits import Terms, with_count, with_terms
from scheduler.model.errors import Conflicted, NoFit, NoRoom, OverQuota
from scheduler.model.records import live_request
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.model.topology import check_segments
from scheduler.placement.additions import Addition
from scheduler.placement.fit import NO_MASK
from scheduler.placement.place import PlacementResult, place, search
from scheduler.placement.policy_result import PolicyResult
from scheduler.placement.resizing import BeingMoved, member_index
from scheduler.placement.snapshot import Snapshot
from scheduler.plan.plan import Change, Plan
from scheduler.solver.problem import Runner


class Scale(Struct, frozen=True):
    key: str
    uid: str | None
    member: str | None
    count: int
    epoch: int = 0


_SCALE = Method("scale", Scale, Entered)


class Scaling:
    """Changes a member's count. Any replica takes a call, and the leader decides it."""

    def __init__(
        self,
        context: Context,
        leader: LeaderState,
        applier: Applier,
        chain: Chain,
        planner: QueuePlanner,
        solver: Runner,
    ) -> None:
        self._context, self._leader, self._applier = context, leader, applier
        self._chain, self._planner, self._solver = chain, planner, solver
        context.link.serve(_SCALE, self._scale)

    async def scale(self, scale: Scale) -> RequestRecord:
        entered = await self._context.call_leader_once(
            _SCALE, lambda epoch: structs.replace(scale, epoch=epoch), self._context.set_seconds
        )
        return entered.record

    async def _scale(self, scale: Scale) -> Entered:
        context = self._context
        ring = context.ring_at(scale.epoch)
        node, claim = await context.look_up(scale.key)
        old = holder(scale.key, scale.uid, live_request(node))
        require_placed(old)
        member = member_index(old, scale.member)
        if not (more := scale.count - old.spec.members[member].count):
            return Entered(old)
        if old.moves:
            raise BeingMoved("an instance of the request is being moved; confirm or abort that first")
        new = with_count(old, member, scale.count)
        check_segments(new.spec)
        if more < 0 and new.jobs:  # Those that are left may all have ended.
            new, _ = with_reports(new, (), context.world.wall_time())
        change = Change(scale.key, claim, old, new)
        plan = await self._growth(change, member) if more > 0 else Plan((change,))
        try:
            await self._applier.apply(ring, plan)
        except (Conflicted, NoFit) as stale:  # The caller tries again.
            raise Unreachable(f"the cluster keeps changing: {stale.detail}") from stale
        for each in plan.changes:
            if each.old and (more < 0 or each.key != scale.key):
                await offer_room_of(context, each.old)
        return Entered(plan.changes[-1].new or new)

    async def _growth(self, change: Change, member: int) -> Plan:
        """The plan that gives the change's new instances their places. Raises the refusal."""
        context, wanted = self._context, change.new
        assert wanted
        await self._leader.catch_up()
        evaluated = await self._chain.evaluate(wanted.spec, patience=context.solve_seconds)
        async with self._leader.snapshot() as snapshot:
            if (cached := self._leader.requests.get(change.key)) is None or cached.record != change.old:
                raise Unreachable("the request keeps changing")
            spare_of, addition = context.shard.slice.rules.reservation, Addition(snapshot, wanted, member)
            result, victims = self._place(
                snapshot, structs.replace(wanted, spec=addition.spec), addition.narrowed(evaluated)
            )
            evictions = [self._eviction(victim, wanted.spec) for victim in victims]
        result = await search(result, self._solver, context.solve_seconds)
        if result.refusal:
            raise addition.reworded(result.refusal)
        changes = *evictions, change._replace(new=addition.completed(result.grants))
        return Plan(changes, evaluated.config, wanted.started_at, addition.counted, spare_of=spare_of)

    def _place(
        self, snapshot: Snapshot, part: RequestRecord, policy_result: PolicyResult
    ) -> tuple[PlacementResult, Sequence[RequestRecord]]:
        """In free room that no earlier waiter needs, or else in that of victims."""
        spec, planner, now = part.spec, self._planner, self._context.world.wall_time()
        shares = planner.shares(snapshot, self._leader.requests.used, self._context.shard.slice.config, now)
        if refusal := planner.reservations.quota_refusal(spec, now):
            return PlacementResult(refusal=shares.over_quota(spec) or refusal), ()
        mask = NO_MASK
        if promise := planner.reservations.binding(spec, now):
            promise.hide_pools(snapshot)
            mask = promise.reservation_mask(snapshot.table)
        if refusal := shares.over_quota(spec):
            result = PlacementResult(refusal=refusal)
        else:
            within_quota = partial(shares.headroom(spec).quota_mask, snapshot.table, spec)
            result = place(snapshot, spec, policy_result, within_quota(mask), best=True)
            if promise and not (result.grants or result.undecided):
                with snapshot.trial():
                    promise.hide_hosts(snapshot)
                    spare = place(snapshot, spec, policy_result, within_quota())
                result = spare if spare.grants else result
        if not (isinstance(result.refusal, NoRoom | OverQuota) and (preemptible := planner.running.preemptible)):
            return result, ()
        eviction = choose_victims(snapshot, shares, part, policy_result, mask, preemptible, (), now)
        return (eviction.result, eviction.victims) if eviction else (result, ())

    def _eviction(self, victim: RequestRecord, spec: RequestSpec) -> Change:
        context, cause = self._context, f"a request of priority {spec.priority} needed its room"
        evicted = victim.evicted(cause, context.world.wall_time(), context.clock.elapsed(victim.submitted_at))
        return Change(victim.spec.key, self._leader.requests.claim(victim.spec.key), victim, evicted)


class TermEdits:
    """Changes a request's priority and time limits, on any replica."""

    def __init__(self, context: Context, applier: Applier) -> None:
        self._context = context
        self._applier = applier

    async def change(self, key: str, uid: str | None, terms: Terms) -> RequestRecord:
        context = self._context

        async def attempt(ring: Ring) -> RequestRecord:
            nonlocal uid
            while True:
                node, claim = await context.look_up(key)
                old = holder(key, uid, live_request(node))
                uid, new = old.uid, with_terms(old, terms)
                if new == old:
                    return old
                try:
                    await self._applier.apply(ring, await self._plan(Change(key, claim, old, new)))
                    return new
                except (Conflicted, NoFit) as error:
                    if "reasons" in error.facts:
                        raise NoRoom(f"{error.detail}; the old limits stand", **error.facts) from None

        record = await context.persist(attempt)
        await offer(context)
        return record

    async def _plan(self, change: Change) -> Plan:
        """More time is more room, so it must pass the policies, as it did to start."""
        _, _, old, new = change
        assert old and new
        config = None
        if change.extends:
            config = self._context.shard.slice.rules.config  # Taken first: they may be replaced while they are asked.
            await permit_growth(self._context, old, new)
        if new.spec.needs_leader:
            await announce(self._context, new.spec)
        return Plan((change,), config)
