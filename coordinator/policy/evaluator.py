"""The evaluator of filters and scores on each owner, and the calls that collect its answers."""

import asyncio
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import numpy as np
from msgspec import Struct

from coordinator.context import Context
from coordinator.policy.in_force import InForce
from coordinator.policy.readings import Site
from ring.errors import Unreachable
from ring.hashring import Ring
from ring.link import Method
from ring.tasks import gather_all
from scheduler.model.requests import RequestSpec
from scheduler.placement import fit
from scheduler.placement.admission import admitted
from scheduler.placement.fit import NO_MASK, Tally
from scheduler.placement.policy_result import UNSCORED, PolicyMask, PolicyOutcome, PolicyResult
from scheduler.placement.table import HostTable, Mask
from scheduler.policy.columns import RuleColumn, RuleColumns
from scheduler.policy.readings import HostReadings
from scheduler.policy.rulebook import CompiledPolicy
from scheduler.policy.rules import METRICS, Failed, Inputs, fingerprint
from scheduler.shard.draft import Draft

_RULES = ("filter", "score")


class HostEvaluator:
    """Evaluates filters and scores on the hosts that this replica owns."""

    def __init__(self, context: Context, in_force: InForce, site: Site, readings: HostReadings) -> None:
        self.in_force = in_force
        self._world = context.world
        self._table = context.shard.slice.table
        self._site = site
        self._readings = readings
        self._columns = RuleColumns(self._table, readings)
        self._rulebook = in_force.rulebook
        self._latest: tuple[PolicyResult, int, PolicyMask] | None = None
        """The last policy mask that depends on the hosts alone, with the version of the columns that it was
        made from."""

    def policy_mask(self, spec: RequestSpec, policy_result: PolicyResult | None) -> PolicyMask | None:
        """None if no policy bears on the hosts. Raises `PoliciesChanged`."""
        self.in_force.require(policy_result)
        if policy_result is None or policy_result.empty:
            return None
        self.tidy()
        version = self._columns.version()
        if self._latest and self._latest[1] == version and self._latest[0] == policy_result:
            return self._latest[2]
        policy_mask = PolicyMask(self._table, policy_result, partial(self._column_of, spec))
        rules = (self._rulebook.entries[step.policy].rule for step in policy_result.steps if step.kind in _RULES)
        if not any(rule.reads_request or rule.reads_site for rule in rules):
            self._latest = policy_result, version, policy_mask
        return policy_mask

    def tidy(self) -> None:
        self._readings.expire(self._world.now())
        if self._rulebook is not self.in_force.rulebook:
            self._rulebook = self.in_force.rulebook
            self._columns.forget()

    def column(self, entry: CompiledPolicy, of_request: Inputs) -> RuleColumn:
        return self._columns.of(entry, of_request, self._of_site(entry))

    def why_not(self, spec: RequestSpec, step: PolicyOutcome, host: str) -> str:
        """In words, for a host that the step rules out."""
        if step.kind != "filter":
            return "the plug-in did not keep it" if step.kind == "plugin" else "it holds the whole request back"
        entry = self._rulebook.entries[step.policy]
        answer = self._columns.answer(entry, entry.rule.request_inputs(spec) | self._of_site(entry), host)
        if isinstance(answer, Failed):
            return answer.cause
        described = self._table.hosts[host]
        read = entry.rule.host_inputs(described, self._readings.of((host, described.record.key))).get(METRICS, {})
        figures = "".join(f"; {name} is {_shown(value)}" for name, value in read.items())
        return f"`{entry.policy.rule_in_one_line}` is false{figures}"

    def _column_of(self, spec: RequestSpec, policy: str) -> RuleColumn:
        entry = self._rulebook.entries[policy]
        return self.column(entry, entry.rule.request_inputs(spec))

    def _of_site(self, entry: CompiledPolicy) -> Inputs:
        return entry.rule.site_inputs(self._site.values(), self._world.wall_time()) if entry.rule.reads_site else {}


def _shown(value: object) -> str:
    return (
        f"{value:.12g}" if isinstance(value, float) else str(value).lower() if isinstance(value, bool) else repr(value)
    )


T = TypeVar("T")


class PolicyInquiry(Struct, frozen=True, array_like=True):
    epoch: int
    spec: RequestSpec
    policy_result: PolicyResult
    member: int = 0
    occupied: bool = False
    uncordoned: tuple[str, ...] = ()


class Eligible(Struct, frozen=True, array_like=True):
    hosts: list[str]
    slots: int


class Answers(Struct, frozen=True, array_like=True):
    hosts: list[str]
    scores: list[float]


ELIGIBLE = Method("policy_eligible", PolicyInquiry, Eligible)
TALLY = Method("policy_tally", PolicyInquiry, Tally)
ANSWERS = Method("policy_answers", PolicyInquiry, Answers)


class Inquiries:
    """The calls that ask every owner for its eligible hosts, and for its rules' results."""

    def __init__(self, context: Context, judge: HostEvaluator) -> None:
        self._context = context
        self._judge = judge
        context.link.serve(ELIGIBLE, partial(self._answer, self._eligible))
        context.link.serve(TALLY, partial(self._answer, self._tally))
        context.link.serve(ANSWERS, partial(self._answer, self._answers))

    async def eligible(self, ring: Ring, inquiry: PolicyInquiry) -> Eligible:
        """The hosts that pass and have room for the member; or would have if they were empty, if `occupied`."""
        parts = await self._ask(ring, ELIGIBLE, inquiry)
        return Eligible(sorted(host for part in parts for host in part.hosts), sum(part.slots for part in parts))

    async def reasons(self, ring: Ring, spec: RequestSpec, policy_result: PolicyResult) -> dict[str, int]:
        return fit.total(await self._ask(ring, TALLY, PolicyInquiry(ring.epoch, spec, policy_result))).reasons

    async def filled_in(self, ring: Ring, spec: RequestSpec, config: int, step: PolicyOutcome) -> PolicyOutcome:
        """A filter or a score with its answers, for a table that is not an owner's."""
        parts = await self._ask(ring, ANSWERS, PolicyInquiry(ring.epoch, spec, PolicyResult(config, (step,))))
        hosts = tuple(host for part in parts for host in part.hosts)
        return PolicyOutcome(step.policy, step.kind, hosts, tuple(score for part in parts for score in part.scores))

    async def _ask(self, ring: Ring, method: Method[PolicyInquiry, T], inquiry: PolicyInquiry) -> list[T]:
        answers, silence = await self._context.ask_all(ring.members, method, inquiry)
        if silence:
            raise Unreachable(silence.detail)  # These calls write nothing.
        return list(answers.values())

    async def _answer(self, decide: Callable[[PolicyInquiry, Draft], T], inquiry: PolicyInquiry) -> T:
        shard = self._context.shard
        await shard.slice.holds.wait_for_present(only_freeing=True)
        return await shard.submit(partial(decide, inquiry), inquiry.epoch)

    def _eligible(self, inquiry: PolicyInquiry, draft: Draft) -> Eligible:
        table, member = draft.table, inquiry.spec.members[inquiry.member]
        ready = table.ready | table.mask_of(inquiry.uncordoned)
        hosts = (
            fit.possible(table, member) & ready
            if inquiry.occupied
            else fit.fitting(table, member, fit.FeasibilityMask(ready=ready))
        )
        if (passing := admitted(table, inquiry.spec, None)) is not None:
            hosts = hosts & passing
        if policy_mask := self._judge.policy_mask(inquiry.spec, inquiry.policy_result):
            hosts = policy_mask.narrowed(inquiry.member, hosts)
        return Eligible(_names(table, hosts), int(fit.slots(table, member, hosts).sum()))

    def _tally(self, inquiry: PolicyInquiry, draft: Draft) -> Tally:
        policy_mask = self._judge.policy_mask(inquiry.spec, inquiry.policy_result)
        return fit.tally(draft.table, inquiry.spec.members[0], policy_mask.feasibility(0) if policy_mask else NO_MASK)

    def _answers(self, inquiry: PolicyInquiry, draft: Draft) -> Answers:
        table, policy_mask = draft.table, self._judge.policy_mask(inquiry.spec, inquiry.policy_result)
        assert policy_mask
        if not policy_mask.scores:
            return Answers(_names(table, policy_mask.narrowed(0, table.present)), [])
        scored = table.present & (policy_mask.scores[0] != UNSCORED)
        return Answers(_names(table, scored), policy_mask.scores[0][scored].tolist())


def _names(table: HostTable, hosts: Mask) -> list[str]:
    return [table.names[row] for row in np.flatnonzero(hosts).tolist()]


_COUNT_SECONDS = 1.0
_MOST_COUNTS = 1_024


class AnswerCache:
    """On the leader: the owners' answers, fetched once for all the waiters that would get the same."""

    def __init__(self, context: Context, in_force: InForce, inquiries: Inquiries) -> None:
        self._context = context
        self._in_force = in_force
        self._inquiries = inquiries
        self._about_to_ask: dict[bytes, asyncio.Future[Any]] = {}
        self._counts: dict[bytes, tuple[float, dict[str, int]]] = {}

    async def filled_in(self, ring: Ring, spec: RequestSpec, policy_result: PolicyResult) -> PolicyResult:
        """Callers in one turn of the event loop share their calls, so none gets answers from before it asked."""
        self._in_force.require(policy_result)

        async def fill(step: PolicyOutcome, key: bytes) -> PolicyOutcome:
            if step.kind == "plugin":
                return step
            return await self._shared(key, partial(self._inquiries.filled_in, ring, spec, policy_result.config, step))

        keys = [self._key(spec, policy_result.config, step) for step in policy_result.steps]
        return PolicyResult(policy_result.config, tuple(await gather_all(map(fill, policy_result.steps, keys))))

    async def reasons(self, ring: Ring, spec: RequestSpec, policy_result: PolicyResult) -> dict[str, int]:
        """These only inform, so they may be a little old."""
        self._in_force.require(policy_result)
        key = fingerprint(
            [spec.members[0].where, *(self._key(spec, policy_result.config, step) for step in policy_result.steps)]
        )
        if key not in self._counts or self._context.world.now() > self._counts[key][0]:
            reasons = await self._shared(key, partial(self._inquiries.reasons, ring, spec, policy_result))
            if len(self._counts) >= _MOST_COUNTS:
                self._counts.clear()
            self._counts[key] = self._context.world.now() + _COUNT_SECONDS, reasons
        return self._counts[key][1]

    def _key(self, spec: RequestSpec, config: int, step: PolicyOutcome) -> bytes:
        is_rule = step.kind in ("filter", "score")
        inputs = self._in_force.rulebook.entries[step.policy].rule.request_inputs(spec) if is_rule else None
        return fingerprint((config, step, inputs))

    async def _shared(self, key: bytes, fetch: Callable[[], Coroutine[Any, Any, T]]) -> T:
        async def run(future: asyncio.Future[T]) -> None:
            del self._about_to_ask[key]
            try:
                future.set_result(await fetch())
            except Exception as error:
                future.set_exception(error)
                future.exception()  # Everyone who asked may have given up, and then nobody else retrieves it.

        if key not in self._about_to_ask:
            self._about_to_ask[key] = future = asyncio.get_running_loop().create_future()
            self._context.tasks.start(run(future))
        result: T = await asyncio.shield(self._about_to_ask[key])
        return result
