"""Ask a plug-in about each member of one request, and remember what it said."""

from dataclasses import dataclass, field

from msgspec import Struct

from coordinator.policy.inquiries import Inquiries, Inquiry
from coordinator.policy.plugins import PluginFailed, Plugins, Question
from coordinator.policy.walk import Unanswered
from ring.hashring import Ring
from ring.tasks import gather_all
from scheduler.policy.documents import Policy
from scheduler.policy.rulebook import Entry
from scheduler.requests import RequestSpec
from scheduler.screening import Choice, Screening


class Said(Struct, frozen=True):
    policy: Policy
    choices: tuple[Choice, ...] = ()
    failure: str = ""

    def outcome(self) -> tuple[Choice, ...]:
        if self.failure:
            raise PluginFailed(self.failure)
        return self.choices


@dataclass(slots=True)
class Consultation:
    inquiries: Inquiries
    plugins: Plugins
    spec: RequestSpec
    may_displace: bool
    """A request that may evict others, or outwait them, is offered occupied hosts when it finds no room."""
    dry_run: bool
    uncordoned: tuple[str, ...]
    said: dict[str, Said] = field(default_factory=dict)

    async def consult(self, ring: Ring, entry: Entry, so_far: Screening) -> tuple[Choice, ...]:
        """For a client that is waiting. The plug-in is asked again only if a host that it kept has been taken."""
        if entry.policy.timeout is None:
            if not self.spec.wait:
                raise Unanswered("has no timeout, so it is asked only of requests that wait")
            raise Unanswered("has no timeout, so only the queue asks it" if self.dry_run else "has not answered yet")
        said = self.said.get(entry.name)
        if said and said.policy == entry.policy and said.failure:
            return said.outcome()
        offered = await self.offered(ring, entry, so_far)
        if not (said and said.policy == entry.policy and all(map(_stands, said.choices, offered))):
            said = self.said[entry.name] = await self.ask(entry, offered)
        return said.outcome()

    async def offered(self, ring: Ring, entry: Entry, so_far: Screening) -> list[list[str]]:
        """For each member. By the time that a person answers, other hosts will have room."""

        async def for_member(index: int) -> list[str]:
            async def eligible(*, occupied: bool) -> tuple[list[str], int]:
                inquiry = Inquiry(ring.epoch, self.spec, so_far, index, occupied, self.uncordoned)
                found = await self.inquiries.eligible(ring, inquiry)
                return found.hosts, found.slots

            if entry.policy.timeout is not None:
                hosts, slots = await eligible(occupied=False)
                if slots >= self.spec.members[index].count or not self.may_displace:
                    return hosts
            return (await eligible(occupied=True))[0]

        return await gather_all(map(for_member, range(len(self.spec.members))))

    async def ask(self, entry: Entry, offered: list[list[str]]) -> Said:
        async def for_member(name: str, hosts: list[str]) -> Choice:
            question = Question(entry.name, entry.policy, self.spec, name, hosts, self.dry_run)
            kept = await self.plugins.ask(question) if hosts else []  # An empty result stops the chain.
            return Choice(tuple(kept), tuple(sorted(set(hosts).difference(kept))))

        try:
            names = [member.name for member in self.spec.members]
            return Said(entry.policy, tuple(await gather_all(map(for_member, names, offered))))
        except PluginFailed as error:
            return Said(entry.policy, failure=error.detail)


def _stands(choice: Choice, offered: list[str]) -> bool:
    return set(offered).issuperset(choice.kept) if choice.kept or choice.dropped else not offered
