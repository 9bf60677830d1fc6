"""A resize that takes more is new work on its hosts, so the chain must pass it there. Giving back is always allowed."""

from functools import partial

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.inquiries import Inquiries
from coordinator.policy.plugins import Plugins, Question
from coordinator.policy.walk import Unanswered, Walker
from ring.hashring import Ring
from ring.link import Method
from scheduler.errors import NoRoom
from scheduler.policy.rulebook import Entry
from scheduler.requests import RequestRecord, RequestSpec
from scheduler.screening import Choice, Screening, Step


class Growth(Struct, frozen=True):
    spec: RequestSpec
    """At its new size."""
    member: int
    hosts: list[str]


_PERMIT = Method("policy_permit_growth", Growth, Done)


async def permit_growth(context: Context, old: RequestRecord, new: RequestRecord) -> None:
    """Raises the refusal."""
    for index, (was, member) in enumerate(zip(old.spec.members, new.spec.members, strict=True)):
        if any(amount > was.resources.get(resource, 0) for resource, amount in member.resources.items()):
            hosts = sorted({grant.host for grant in new.debits if grant.member == index})
            await context.link.call(context.name, _PERMIT, Growth(new.spec, index, hosts))


class Growths:
    def __init__(self, context: Context, walker: Walker, inquiries: Inquiries, plugins: Plugins) -> None:
        self._context = context
        self._walker = walker
        self._inquiries = inquiries
        self._plugins = plugins
        context.link.serve(_PERMIT, self._permit)

    async def _permit(self, growth: Growth) -> Done:
        ring = self._context.membership.ring
        walk = await self._walker.walk(growth.spec, partial(self._consult, ring, growth))
        if walk.refusal:
            reasons = {walk.screening.steps[-1].cause: len(growth.hosts)}
            detail = f"{walk.refusal.detail}; the old size stands"
            raise type(walk.refusal)(detail, **walk.refusal.facts, reasons=reasons)
        await self._require_passing(ring, growth, walk.screening)
        return Done()

    async def _consult(self, ring: Ring, growth: Growth, entry: Entry, so_far: Screening) -> tuple[Choice, ...]:
        await self._require_passing(ring, growth, so_far)
        if entry.policy.timeout is None:
            raise Unanswered("has no timeout, and a resize cannot wait")
        member = growth.spec.members[growth.member].name
        kept = await self._plugins.ask(Question(entry.name, entry.policy, growth.spec, member, growth.hosts))
        return (Choice(tuple(kept)),)

    async def _require_passing(self, ring: Ring, growth: Growth, screening: Screening) -> None:
        for step in screening.steps:
            if step.kind != "score":
                passing = await self._passing(ring, growth.spec, screening.config, step)
                if failing := sorted(set(growth.hosts).difference(passing)):
                    detail = f"the policy {step.policy} rules out host {failing[0]}; the old size stands"
                    raise NoRoom(detail, reasons={step.cause: len(failing)})

    async def _passing(self, ring: Ring, spec: RequestSpec, config: int, step: Step) -> tuple[str, ...]:
        if step.kind == "plugin":
            return step.choices[0].kept
        return (await self._inquiries.filled_in(ring, spec, config, step)).hosts or ()
