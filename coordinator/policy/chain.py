"""The policy chain of one replica: its parts, and the ways in for the router, the queue and explanations."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.consulting import Consultation, Said
from coordinator.policy.dealer import Dealer
from coordinator.policy.dossiers import Dossiers
from coordinator.policy.gathering import Gathering
from coordinator.policy.growth import Growths
from coordinator.policy.host_readings import OwnedReadings
from coordinator.policy.in_force import InForce
from coordinator.policy.inquiries import Inquiries
from coordinator.policy.judge import Judge
from coordinator.policy.plugins import Plugins
from coordinator.policy.readings import Readings
from coordinator.policy.site import Site
from coordinator.policy.waking import TICK_SECONDS, Waker
from coordinator.policy.walk import Walk, Walker
from ring.errors import Fault
from ring.hashring import Ring
from ring.link import Method
from scheduler.errors import GateClosed, NoRoom, PolicyFailed
from scheduler.policy.gates import GateStatus
from scheduler.requests import PENDING, RequestRecord, RequestSpec
from scheduler.screening import PoliciesChanged, Screening, Step, cause_of


class Heard(Struct, frozen=True):
    spec: RequestSpec
    said: dict[str, Said]


HAND_OVER = Method("policy_hand_over", Heard, Done)


class Chain:
    def __init__(self, context: Context) -> None:
        self.wake: Callable[[Iterable[str]], None] = lambda _causes: None
        """The queue's, on this replica."""
        self._context = context
        self.in_force = in_force = InForce(context.shard.slice)
        self._site, self._hosts = Site(context, in_force), OwnedReadings(context)
        self.readings = Readings(context, self._hosts, self._site)
        self.judge = Judge(context, in_force, self._site, self._hosts.store)
        self.dealer = Dealer(context, self.judge)
        self.plugins = Plugins(context)
        self._inquiries = Inquiries(context, self.judge)
        self._gathering = Gathering(context, in_force, self._inquiries)
        self._walker = Walker(context, in_force, self._site)
        self._waker = Waker(context, self.judge, self._site, self._hosts, lambda causes: self.wake(causes))
        self._dossiers = Dossiers(context, partial(self.consultation, may_displace=True), self._answered)
        Growths(context, self._walker, self._inquiries, self.plugins)
        context.link.serve(HAND_OVER, self._take_over)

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

    async def walk(self, ring: Ring, consultation: Consultation) -> Walk:
        """For a client that is waiting. Its screening is for the owners to apply."""
        if not self._site.complete:
            await self._site.catch_up(ring)
        return await self._walker.walk(consultation.spec, partial(consultation.consult, ring))

    async def admit(self, ring: Ring, consultation: Consultation) -> Screening:
        """As `walk`, but raises the refusal. Counting its reasons also shows that the policies are current."""
        walk = await self.walk(ring, consultation)
        if walk.refusal:
            walk.refusal.facts["reasons"] = await self._inquiries.reasons(ring, consultation.spec, walk.screening)
            raise walk.refusal
        return walk.screening

    async def hand_over(self, ring: Ring, consultation: Consultation) -> None:
        """Before a request goes to the queue, so that its plug-ins need not be asked twice."""
        if consultation.said:
            await self._context.link.call(ring.coordinator, HAND_OVER, Heard(consultation.spec, consultation.said))

    async def screen(
        self, spec: RequestSpec, waiter: RequestRecord | None = None, *, patience: float = 0.0
    ) -> Screening:
        """On the coordinator, for any table. Raises the refusal if a gate or a plug-in holds the request back.

        It waits for each plug-in for `patience` seconds. The call goes on after that, and its answer wakes the queue.
        """
        while self.applies(spec):
            try:
                return await self._screen(self._context.membership.ring, spec, waiter, patience)
            except PoliciesChanged:
                await self._context.shard.barrier()
        return Screening(self.in_force.config)

    def observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        """Follows the roster. What was said of a request ends with its wait."""
        self._waker.note(key, waits=new is not None and new.state == PENDING)
        if new is None or (new.state != PENDING and (old is None or old.state != new.state)):
            self._dossiers.forget(key)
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
            self._hosts.follow_ring()
            self._site.observe()
            self.judge.tidy()
            self._waker.tick()
            for name in dict.fromkeys(
                self._dossiers.due(self.in_force.rulebook.policies if context.coordinates else {})
            ):
                self._answered(name)

    async def _screen(self, ring: Ring, spec: RequestSpec, waiter: RequestRecord | None, patience: float) -> Screening:
        await self._site.catch_up(ring)
        walk = self._walker.stop(spec)
        if walk:
            self._waker.forget(spec.key)
        elif waiter and (gate := self._waker.let_through(waiter)):
            refusal = GateClosed(f"the gate {gate} is open, and lets its waiters through in turn", policy=gate)
            walk = Walk(Screening(self.in_force.config, (Step(gate, "closed"),)), refusal)
        walk = walk or await self._walker.walk(spec, partial(self._dossiers.consult, spec, patience))
        if walk.refusal:
            walk.refusal.facts["reasons"] = await self._gathering.reasons(ring, spec, walk.screening)
            raise walk.refusal
        return await self._gathering.filled_in(ring, spec, walk.screening)

    def _answered(self, plugin: str) -> None:
        self.wake([PolicyFailed.code, NoRoom.code, cause_of(plugin)])

    async def _take_over(self, heard: Heard) -> Done:
        self._dossiers.take_over(heard.spec, heard.said)
        return Done()
