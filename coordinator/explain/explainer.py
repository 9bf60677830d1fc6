"""Plans, explanations and capacity for one client's call, from the shards' facts and from dry runs."""

import contextlib
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace
from functools import partial

from msgspec import structs

from coordinator import calls
from coordinator.context import CALL_SECONDS, IsOpen
from coordinator.explain import service
from coordinator.explain.capacity import (
    Capacity,
    CapacitySummary,
    Wish,
    count_copies,
    has_wishes,
    judge_wishes,
    take_summary,
)
from coordinator.explain.dry_runs import DryRunner, Trial
from coordinator.explain.phrases import by_evicting
from coordinator.explain.room import HostVerdict
from coordinator.explain.suggestions import ConflictingSubset, Suggestion, find_conflict, suggest
from coordinator.jobs.outcomes import outcome_of
from coordinator.leader.cross_shard import placement_context
from coordinator.policy.evaluation import Consultation
from coordinator.replica import Replica
from ring.hashring import Ring
from scheduler.model.errors import Busy, NotFound, Refusal, Undecided
from scheduler.model.hosts import HostSpec
from scheduler.model.requests import PENDING, RequestRecord, RequestSpec, hosts_of
from scheduler.model.tenants import tenant_tree
from scheduler.placement.charges import depends_on_hosts
from scheduler.shard.slice import read_hosts

FITS = "fits"
BUDGET_SECONDS, LONGEST_BUDGET_SECONDS = 10.0, 60.0
_SHARE_FOR_CONFLICT = 0.4


@dataclass(frozen=True)
class Explanation:
    outcome: str
    detail: str
    summary: CapacitySummary
    record: RequestRecord | None = None
    wishes: list[Wish] = field(default_factory=list)
    conflict: ConflictingSubset | None = None
    suggestions: list[Suggestion] = field(default_factory=list)
    cut_short: bool = False

    @property
    def host(self) -> HostVerdict | None:
        if (verdict := self.summary.host) is None or self.record is None:
            return verdict
        placed = Counter[int]()
        for grant in self.record.unfinished:
            placed[grant.member] += grant.count * (grant.host == verdict.name)
        members = [structs.replace(member, placed=placed[index]) for index, member in enumerate(verdict.members)]
        return HostVerdict(verdict.name, members)


class Explainer:
    """Answers one `plan`, `explain` or `capacity` call."""

    def __init__(self, replica: Replica, is_open: IsOpen, budget_seconds: float = BUDGET_SECONDS) -> None:
        self._replica = replica
        self._context = replica.context
        self._is_open = is_open
        self._prober = DryRunner(self._dry_run, replica.context.world, budget_seconds)

    async def plan(self, spec: RequestSpec) -> tuple[RequestRecord, list[Wish]]:
        """Raises the refusal."""
        record = await self._dry_run(Trial(spec), None)
        return record, await self._wishes(record, await self._summary(spec), stored=False) if has_wishes(spec) else []

    async def capacity(self, spec: RequestSpec) -> Capacity:
        summary, tenant = await self._summary(spec), spec.tenant
        tree, left = tenant_tree(self._context.shard.slice.config), {}
        if tree.limited(tenant):
            standing = (await self._replica.tenants.standings([tenant]))[tenant]
            left = standing.left_if_preemptible if spec.preemptible else standing.left
        return await count_copies(self._prober, spec, summary, left, by_hosts=depends_on_hosts(tree, spec))

    async def explain_stored(self, record: RequestRecord, host: str | None = None) -> Explanation:
        summary = await self._summary(record.spec, host)
        wishes = await self._wishes(record, summary, stored=True)
        detail = outcome_of(record)
        if record.state == PENDING:
            return replace(await self._explain_new(record.spec, summary), outcome=PENDING, detail=detail, record=record)
        return Explanation(record.state, detail, summary, record, wishes)

    async def explain(self, spec: RequestSpec, host: str | None = None) -> Explanation:
        """As a submit would, this finds the request that stands under the id if its content is the same."""
        standing = None
        with contextlib.suppress(NotFound):
            standing = await self._replica.reads.request(spec.tenant, spec.id)
        if standing and standing.spec.same_content(spec):
            return await self.explain_stored(standing, host)
        found = await self._explain_new(spec, await self._summary(spec, host))
        if standing:
            return replace(found, detail=f"{found.detail} Another request has the id {spec.id}, and keeps its room.")
        return found

    async def _explain_new(self, spec: RequestSpec, summary: CapacitySummary) -> Explanation:
        prober, conflict = self._prober, None
        if refusal := summary.held_back:
            return Explanation(refusal.code, f"It is held back: {refusal.detail}.", summary)
        answer = await prober.answer(Trial(spec))
        if not isinstance(answer, Refusal):
            detail = f"It fits{by_evicting(len(answer.evicts))}."
            return Explanation(FITS, detail, summary, answer, await self._wishes(answer, summary, stored=False))
        if not isinstance(answer, Undecided):
            with prober.using(_SHARE_FOR_CONFLICT):
                conflict = await find_conflict(prober, spec)
        suggestions = await suggest(prober, spec, conflict, summary.cordoned)
        verdict = "It may or may not fit" if isinstance(answer, Undecided) else "It does not fit"
        detail = f"{verdict}: {answer.detail}" + ("" if answer.detail.endswith("?") else ".")
        return Explanation(answer.code, detail, summary, None, [], conflict, suggestions, prober.cut_short)

    async def _dry_run(self, trial: Trial, seconds: float | None) -> RequestRecord:
        assume = calls.Assumptions(trial.uncordoned, seconds or 0.0, ignore_id=True)
        async with self._turn(trial.spec.tenant):
            return (await self._replica.router.submit(trial.spec, self._is_open, dry_run=True, assume=assume)).record

    async def _summary(self, spec: RequestSpec, host: str | None = None) -> CapacitySummary:
        chain = self._replica.chain
        consultation = chain.consultation(spec, may_displace=False, dry_run=True)
        seconds = CALL_SECONDS + chain.in_force.rulebook.plugin_seconds
        async with self._turn(spec.tenant):
            return await self._context.persist(partial(self._ask_shards, consultation, host), seconds)

    @contextlib.asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
        """For one step, not the whole call, so that a long explanation keeps no short one waiting."""
        async with self._replica.explain_steps.take(tenant, CALL_SECONDS) as taken:
            if not taken:
                raise Busy(f"too many plans and explanations are ahead of this one of the tenant {tenant}")
            yield

    async def _ask_shards(self, consultation: Consultation, host: str | None, ring: Ring) -> CapacitySummary:
        context, spec = self._context, consultation.spec
        await context.shard.barrier()
        rulebook, evaluation = (
            self._replica.chain.in_force.rulebook,
            await self._replica.chain.evaluation(ring, consultation),
        )
        placement = await placement_context(context, ring, spec, evaluation.policy_result)
        question = service.HostQuestion(ring.epoch, spec, placement, host or "")
        rooms, silence = await context.ask_all(ring.members, service.ROOM, question)
        if silence:
            raise silence
        verdict = await context.link.call(ring.owner(host), service.HOST_VERDICT, question) if host else None
        return await take_summary(spec, question.placement_context, list(rooms.values()), verdict, rulebook, evaluation)

    async def _wishes(self, record: RequestRecord, summary: CapacitySummary, *, stored: bool) -> list[Wish]:
        async def read(_ring: Ring) -> dict[str, HostSpec]:
            hosts = await read_hosts(self._context.store, hosts_of(record.grants))
            return {name: host.spec for name, host in hosts.items()}

        if not record.grants or not has_wishes(record.spec):
            return []
        return list(judge_wishes(record, await self._context.persist(read), summary, stored=stored))
