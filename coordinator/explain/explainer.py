"""Plans, explanations and capacity for one client's call, from the shards' facts and from dry runs."""

import contextlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from coordinator import calls
from coordinator.context import CALL_SECONDS, IsOpen
from coordinator.explain import service
from coordinator.explain.capacity import Capacity, count_copies
from coordinator.explain.census import Census, take_census
from coordinator.explain.conflicts import Conflict, find_conflict
from coordinator.explain.edits import Trial
from coordinator.explain.host_verdicts import HostVerdict
from coordinator.explain.phrases import by_evicting
from coordinator.explain.probes import Prober
from coordinator.explain.suggestions import Suggestion, suggest
from coordinator.explain.wishes import Wish, has_wishes, judge_wishes
from coordinator.gangs import surroundings
from coordinator.policy.consulting import Consultation
from coordinator.replica import Replica
from ring.hashring import Ring
from scheduler.charges import Headroom
from scheduler.errors import NotFound, Refusal, Undecided
from scheduler.hosts import HostSpec
from scheduler.loading import read_hosts
from scheduler.requests import PENDING, RequestRecord, RequestSpec, hosts_of
from scheduler.tenants import tenant_in

FITS = "fits"
BUDGET_SECONDS, LONGEST_BUDGET_SECONDS = 10.0, 60.0
_SHARE_FOR_CONFLICT = 0.4


@dataclass(frozen=True)
class Explanation:
    outcome: str
    detail: str
    census: Census
    record: RequestRecord | None = None
    wishes: list[Wish] = field(default_factory=list)
    conflict: Conflict | None = None
    suggestions: list[Suggestion] = field(default_factory=list)
    cut_short: bool = False

    @property
    def host(self) -> HostVerdict | None:
        if (verdict := self.census.host) is None or self.record is None:
            return verdict
        placed = Counter[int]()
        for grant in self.record.unfinished:
            placed[grant.member] += grant.count * (grant.host == verdict.name)
        members = [structs.replace(member, placed=placed[index]) for index, member in enumerate(verdict.members)]
        return HostVerdict(verdict.name, members)


class Explainer:
    def __init__(self, replica: Replica, is_open: IsOpen, budget_seconds: float = BUDGET_SECONDS) -> None:
        self._replica = replica
        self._context = replica.context
        self._is_open = is_open
        self._prober = Prober(self._dry_run, replica.context.world, budget_seconds)

    async def plan(self, spec: RequestSpec) -> tuple[RequestRecord, list[Wish]]:
        """Raises the refusal."""
        record = await self._dry_run(Trial(spec), None)
        return record, await self._wishes(record, await self._census(spec), stored=False) if has_wishes(spec) else []

    async def capacity(self, spec: RequestSpec) -> Capacity:
        census, tenant = await self._census(spec), spec.tenant
        quota = tenant_in(self._context.shard.slice.config, tenant).quota
        used = (await self._replica.reports.use([tenant]))[tenant] if quota else {}
        return await count_copies(self._prober, spec, census, Headroom(tenant, quota, used))

    async def explain_stored(self, record: RequestRecord, host: str | None = None) -> Explanation:
        census = await self._census(record.spec, host)
        wishes = await self._wishes(record, census, stored=True)
        why = f": {record.hindrance.detail.rstrip('.?')}" if record.hindrance else ""
        detail = f"{record.spec.id} is {record.state}{why}."
        if record.state == PENDING:
            return replace(await self._explain_new(record.spec, census), outcome=PENDING, detail=detail, record=record)
        return Explanation(record.state, detail, census, record, wishes)

    async def explain(self, spec: RequestSpec, host: str | None = None) -> Explanation:
        """As a submit would, this finds the request that stands under the id if its content is the same."""
        standing = None
        with contextlib.suppress(NotFound):
            standing = await self._replica.reads.request(spec.tenant, spec.id)
        if standing and standing.spec.same_content(spec):
            return await self.explain_stored(standing, host)
        found = await self._explain_new(spec, await self._census(spec, host))
        if standing:
            return replace(found, detail=f"{found.detail} Another request has the id {spec.id}, and keeps its room.")
        return found

    async def _explain_new(self, spec: RequestSpec, census: Census) -> Explanation:
        prober, conflict = self._prober, None
        if refusal := census.held_back:
            return Explanation(refusal.code, f"It is held back: {refusal.detail}.", census)
        answer = await prober.answer(Trial(spec))
        if not isinstance(answer, Refusal):
            detail = f"It fits{by_evicting(len(answer.evicts))}."
            return Explanation(FITS, detail, census, answer, await self._wishes(answer, census, stored=False))
        if not isinstance(answer, Undecided):
            with prober.using(_SHARE_FOR_CONFLICT):
                conflict = await find_conflict(prober, spec)
        suggestions = await suggest(prober, spec, conflict, census.cordoned)
        verdict = "It may or may not fit" if isinstance(answer, Undecided) else "It does not fit"
        detail = f"{verdict}: {answer.detail}" + ("" if answer.detail.endswith("?") else ".")
        return Explanation(answer.code, detail, census, None, [], conflict, suggestions, prober.cut_short)

    async def _dry_run(self, trial: Trial, seconds: float | None) -> RequestRecord:
        assume = calls.Assumptions(trial.uncordoned, seconds or 0.0, ignore_id=True)
        return (await self._replica.router.submit(trial.spec, self._is_open, dry_run=True, assume=assume)).record

    async def _census(self, spec: RequestSpec, host: str | None = None) -> Census:
        chain = self._replica.chain
        consultation = chain.consultation(spec, may_displace=False, dry_run=True)
        seconds = CALL_SECONDS + chain.in_force.rulebook.plugin_seconds
        return await self._context.persist(partial(self._ask_shards, consultation, host), seconds)

    async def _ask_shards(self, consultation: Consultation, host: str | None, ring: Ring) -> Census:
        context, spec = self._context, consultation.spec
        await context.shard.barrier()
        rulebook, walk = self._replica.chain.in_force.rulebook, await self._replica.chain.walk(ring, consultation)
        around = await surroundings(context, ring, spec, walk.screening)
        question = service.Question(ring.epoch, spec, around, host or "")
        rooms, silence = await context.ask_all(ring.members, service.ROOM, question)
        if silence:
            raise silence
        verdict = await context.link.call(ring.owner(host), service.HOST_VERDICT, question) if host else None
        return await take_census(spec, question.around, list(rooms.values()), verdict, rulebook, walk)

    async def _wishes(self, record: RequestRecord, census: Census, *, stored: bool) -> list[Wish]:
        async def read(_ring: Ring) -> dict[str, HostSpec]:
            hosts = await read_hosts(self._context.store, hosts_of(record.grants))
            return {name: host.spec for name, host in hosts.items()}

        if not record.grants or not has_wishes(record.spec):
            return []
        return list(judge_wishes(record, await self._context.persist(read), census, stored=stored))
