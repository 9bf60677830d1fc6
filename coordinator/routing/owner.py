"""A replica's answers to calls about the hosts that it owns."""

import asyncio
from functools import partial

from coordinator import calls
from coordinator.backup.repairs import Repairs
from coordinator.context import Context
from coordinator.policy.evaluator import HostEvaluator
from coordinator.routing.shard_picker import send_digest
from ring.tasks import gather_all
from scheduler.model.hosts import HostSpec
from scheduler.placement.offers import Offer, make_offer
from scheduler.placement.place import tallies
from scheduler.shard import decisions
from scheduler.shard.digest import Digest, digest_of
from scheduler.shard.draft import Draft
from scheduler.shard.lending import HoldRequest, Lender
from scheduler.shard.reservations import reservation_mask
from scheduler.shard.slice import Settlement


class HostOwner:
    """Serves the RPC calls about this replica's hosts, each as a job of its shard."""

    def __init__(self, context: Context, judge: HostEvaluator, repairs: Repairs) -> None:
        self._judge = judge
        self._repairs = repairs
        self._shard = context.shard
        self._holds = context.shard.slice.holds
        self._wall_time = context.world.wall_time
        self._random = context.world.random
        self._context = context
        self._lender = Lender(context.shard, context.world, context.tasks)
        context.link.serve(calls.PLACE, self._place)
        context.link.serve(calls.SURVEY, self._survey)
        context.link.serve(calls.OFFER, self._offer)
        context.link.serve(calls.HOLD, self._hold)
        context.link.serve(calls.SETTLE, self._settle)
        context.link.serve(calls.RELEASE, self._release)
        context.link.serve(calls.DESCRIBE_HOSTS, self._describe_hosts)
        context.link.serve(calls.CHANGE_HOST, self._change_host)
        context.link.serve(calls.RELABEL_HOST, self._relabel_host)
        context.link.serve(calls.DIGEST, self._digest)

    def _place(self, attempt: calls.Attempt) -> asyncio.Future[calls.Granted]:
        return self._shard.submit(partial(self._decide_place, attempt), attempt.epoch)

    def _decide_place(self, attempt: calls.Attempt, draft: Draft) -> calls.Granted:
        order = attempt.order
        policy_mask = self._judge.policy_mask(order.spec, order.policy_result)
        return calls.Granted(decisions.place(draft, order, policy_mask, patient=attempt.patient))

    async def _survey(self, inquiry: calls.Inquiry) -> calls.Survey:
        await self._holds.wait_for_present(only_freeing=True)
        return await self._shard.submit(partial(_survey, self._judge, inquiry, self._wall_time()), inquiry.epoch)

    async def _offer(self, inquiry: calls.Inquiry) -> Offer:
        if not inquiry.within:  # A holder must not wait for other holds, which may be waiting for its own.
            await self._holds.wait_for_present(only_freeing=not inquiry.dry_run)
        return await self._shard.submit(partial(_make_offer, self._judge, inquiry, self._wall_time()), inquiry.epoch)

    async def _hold(self, request: HoldRequest) -> calls.Hosts:
        return calls.Hosts(await self._lender.hold(request))

    async def _settle(self, settlement: Settlement) -> calls.Done:
        self._shard.settle(settlement)
        return calls.Done()

    async def _release(self, release: calls.Release) -> calls.Done:
        decide = partial(decisions.release, key=release.key, claim=release.claim, record=release.record)
        await self._shard.submit(decide, release.epoch)
        return calls.Done()

    async def _describe_hosts(self, call: calls.Descriptions) -> calls.Hosts:
        for spec in call.specs if call.if_tag is None else ():
            await self._make_readable(call.epoch, spec.name, spec)
        jobs = (
            partial(decisions.describe_host, spec=spec, fresh_key=self._random.getrandbits(63), if_tag=call.if_tag)
            for spec in call.specs
        )
        results = await gather_all(self._shard.submit(job, call.epoch) for job in jobs)
        if any(created for _, created in results):  # So that the caller's next request knows of the new room.
            digest = await self._digest(calls.Done())
            send_digest(self._context, digest)
            self._context.tell(self._context.name, calls.GOSSIP, calls.Gossip(self._context.name, digest))
        return calls.Hosts([host for host, _ in results if call.echo], sum(created for _, created in results))

    async def _change_host(self, change: calls.HostChange) -> calls.Hosts:
        if change.state is None:
            await self._make_readable(change.epoch, change.name, None)
            await self._shard.submit(partial(decisions.delete_host, name=change.name), change.epoch)
            return calls.Hosts([])
        if change.gpus:
            decide = partial(decisions.cordon_gpus, name=change.name, numbers=change.gpus, cordon=change.cordon)
        else:
            decide = partial(decisions.set_host_state, name=change.name, state=change.state, cordon=change.cordon)
        return calls.Hosts([await self._shard.submit(decide, change.epoch)])

    async def _relabel_host(self, change: calls.Relabelling) -> calls.Hosts:
        decide = partial(decisions.relabel_host, name=change.name, changes=change.labels)
        return calls.Hosts([await self._shard.submit(decide, change.epoch)])

    async def _make_readable(self, epoch: int, name: str, spec: HostSpec | None) -> None:
        if (host := self._shard.slice.table.hosts.get(name)) and host.record.unreadable:
            await self._repairs.rewrite_host(epoch, name, spec)

    async def _digest(self, _: calls.Done) -> Digest:
        return await self._shard.submit(lambda draft: digest_of(draft.table), None, fenced=False)


def _survey(judge: HostEvaluator, inquiry: calls.Inquiry, now: float, draft: Draft) -> calls.Survey:
    table, spec = draft.table, inquiry.spec
    feasibility, policy_mask = (
        reservation_mask(table, draft.rules.binding(spec, now)),
        judge.policy_mask(spec, inquiry.placement_context.policy_result),
    )
    return calls.Survey(tallies(table, spec, feasibility, policy_mask))


def _make_offer(judge: HostEvaluator, inquiry: calls.Inquiry, now: float, draft: Draft) -> Offer:
    table, spec = draft.table, inquiry.spec
    hold = draft.holds.by_id.get(inquiry.within)  # A shard without candidates has none.
    within = table.mask_of(hold.hosts if hold else ()) if inquiry.within else None
    policy_mask = judge.policy_mask(spec, inquiry.placement_context.policy_result)
    return make_offer(
        table,
        spec,
        inquiry.placement_context,
        within,
        reservation_mask(table, draft.rules.binding(spec, now)),
        policy_mask,
    )
