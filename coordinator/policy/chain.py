"""The policy chain of one replica: its parts, and the ways in for the router, the queue and explanations."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.evaluation import ChainEvaluator, Consultation, Evaluation, Growths, PluginCache, PluginVerdict
from coordinator.policy.evaluator import AnswerCache, HostEvaluator, Inquiries
from coordinator.policy.in_force import InForce
from coordinator.policy.plugins import Plugins
from coordinator.policy.readings import OwnedReadings, Readings, Site
from coordinator.policy.score_router import ScoreRouter
from coordinator.policy.waking import TICK_SECONDS, Waker
from ring.errors import Fault
from ring.hashring import Ring
from ring.link import Method
from scheduler.model.errors import GateClosed, NoRoom, PolicyFailed
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec
from scheduler.placement.policy_result import PoliciesChanged, PolicyOutcome, PolicyResult, cause_of
from scheduler.policy.gates import GateStatus


class Heard(Struct, frozen=True):
    spec: RequestSpec
    said: dict[str, PluginVerdict]


HAND_OVER = Method("policy_hand_over", Heard, Done)


class Chain:
    """One replica's policy chain: gates, plug-ins, filters and scores."""

    def __init__(self, context: Context) -> None:
        self.wake: Callable[[Iterable[str]], None] = lambda _causes: None
        """The queue's, on this replica."""
        self._context = context
        self.in_force = in_force = InForce(context.shard.slice)
        self._site, hosts = Site(context, in_force), OwnedReadings(context)
        self.readings = Readings(context, hosts, self._site)
        self.judge = HostEvaluator(context, in_force, self._site, hosts.store)
        self.score_router = ScoreRouter(context, self.judge)
        self.plugins = Plugins(context)
        self._inquiries = Inquiries(context, self.judge)
        self.gathering = AnswerCache(context, in_force, self._inquiries)
        self._chain_evaluator = ChainEvaluator(context, in_force, self._site)
        self._waker = Waker(context, self.judge, self._site, hosts, lambda causes: self.wake(causes))
        self._plugin_cache = PluginCache(context, partial(self.consultation, may_displace=True), self._answered)
        Growths(context, self._chain_evaluator, self._inquiries, self.plugins)
        context.link.serve(HAND_OVER, self._take_over)

    def follow_ring(self) -> None:
        self._site.follow_ring()

    def applies(self, spec: RequestSpec) -> bool:
        """Whether any policy bears on the request. The queue treats all others of one shape alike."""
        return bool(self.in_force.rulebook.applying(spec))

    def consults(self, spec: RequestSpec) -> bool:
        """Whether a plug-in does."""
        plugins = self.in_force.rulebook.plugins
        return bool(plugins) and any(entry.applies_to(spec) for entry in plugins)

    def consultation(
        self, spec: RequestSpec, *, may_displace: bool, dry_run: bool = False, uncordoned: tuple[str, ...] = ()
    ) -> Consultation:
        return Consultation(self._inquiries, self.plugins, spec, may_displace, dry_run, uncordoned)

    async def evaluation(self, ring: Ring, consultation: Consultation) -> Evaluation:
        """For a client that is waiting. Its policy result is for the owners to apply."""
        if not self._site.complete:
            await self._site.catch_up(ring)
        return await self._chain_evaluator.evaluation(consultation.spec, partial(consultation.consult, ring))

    async def admit(self, ring: Ring, consultation: Consultation) -> PolicyResult:
        """As `evaluation`, but raises the refusal. Counting its reasons also shows that the policies are current."""
        evaluation = await self.evaluation(ring, consultation)
        if evaluation.refusal:
            evaluation.refusal.facts["reasons"] = await self._inquiries.reasons(
                ring, consultation.spec, evaluation.policy_result
            )
            raise evaluation.refusal
        return evaluation.policy_result

    async def hand_over(self, ring: Ring, consultation: Consultation) -> None:
        """Before a request goes to the queue, so that its plug-ins need not be asked twice."""
        if consultation.said:
            await self._context.link.call(ring.coordinator, HAND_OVER, Heard(consultation.spec, consultation.said))

    async def evaluate(
        self, spec: RequestSpec, waiter: RequestRecord | None = None, *, patience: float = 0.0
    ) -> PolicyResult:
        """On the coordinator, for any table. Raises the refusal if a gate or a plug-in holds the request back.

        It waits for each plug-in for `patience` seconds. The call goes on after that, and its answer wakes the queue.
        """
        while self.applies(spec):
            try:
                return await self._evaluate(self._context.membership.ring, spec, waiter, patience)
            except PoliciesChanged:
                await self._context.shard.barrier()
        return PolicyResult(self.in_force.config)

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        """Follows the request cache. What was said of a request ends with its wait."""
        self._waker.note(key, waits=new is not None and new.state == PENDING)
        if new is None or (new.state != PENDING and (old is None or old.state != new.state)):
            self._plugin_cache.forget(key)
            self._waker.forget(key)

    def gate_status(self, name: str) -> GateStatus | None:
        entry, world = self.in_force.rulebook.entries.get(name), self._context.world
        if entry and entry.kind == "broken":
            return GateStatus("broken", entry.failure)
        if entry is None or entry.kind != "gate":
            return None
        return self._site.gates.status(entry, None, self._site.values(), world.wall_time(), world.now())

    async def run(self) -> None:
        context = self._context
        while True:
            await asyncio.sleep(TICK_SECONDS)
            if not context.shard.ready:
                continue
            if not self._site.complete:
                with contextlib.suppress(Fault):
                    await self._site.catch_up(context.membership.ring)
                continue
            self._site.observe()
            self.judge.tidy()
            self._waker.tick()
            for name in dict.fromkeys(
                self._plugin_cache.due(self.in_force.rulebook.policies if context.coordinates else {})
            ):
                self._answered(name)

    async def _evaluate(
        self, ring: Ring, spec: RequestSpec, waiter: RequestRecord | None, patience: float
    ) -> PolicyResult:
        await self._site.catch_up(ring)
        evaluation = self._chain_evaluator.stop(spec)
        if evaluation:
            self._waker.forget(spec.key)
        elif waiter and (gate := self._waker.let_through(waiter)):
            refusal = GateClosed(f"the gate {gate} is open, and lets its waiters through in turn", policy=gate)
            evaluation = Evaluation(PolicyResult(self.in_force.config, (PolicyOutcome(gate, "closed"),)), refusal)
        evaluation = evaluation or await self._chain_evaluator.evaluation(
            spec, partial(self._plugin_cache.consult, spec, patience)
        )
        if evaluation.refusal:
            evaluation.refusal.facts["reasons"] = await self.gathering.reasons(ring, spec, evaluation.policy_result)
            raise evaluation.refusal
        return await self.gathering.filled_in(ring, spec, evaluation.policy_result)

    def _answered(self, plugin: str) -> None:
        self.wake([PolicyFailed.code, NoRoom.code, cause_of(plugin)])

    async def _take_over(self, heard: Heard) -> Done:
        self._plugin_cache.take_over(heard.spec, heard.said)
        return Done()
