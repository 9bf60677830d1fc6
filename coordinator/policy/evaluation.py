"""Evaluation of the policy chain for one request or resize, with the cache of plug-ins' answers."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.evaluator import Inquiries, PolicyInquiry
from coordinator.policy.in_force import InForce
from coordinator.policy.plugins import PluginFailed, PluginQuestion, Plugins
from coordinator.policy.readings import Site
from ring.backoff import Backoff
from ring.errors import Fault
from ring.hashring import Ring
from ring.link import Method
from ring.tasks import gather_all
from scheduler.model.edits import runs_longer
from scheduler.model.errors import GateClosed, NoRoom, PolicyFailed, Refusal
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.placement.policy_result import Choice, PolicyOutcome, PolicyResult
from scheduler.policy import documents
from scheduler.policy.documents import Policy
from scheduler.policy.rulebook import CompiledPolicy
from scheduler.policy.rules import fingerprint

Consult = Callable[[CompiledPolicy, PolicyResult], Awaitable[tuple[Choice, ...]]]
"""Gets a plug-in's choices among the hosts that pass a policy result. Raises `PluginFailed` or `Unanswered`."""


class Unanswered(Exception):
    """A plug-in's answer is not to be had yet. The text completes "the plug-in NAME ..."."""


class Note(Struct, frozen=True):
    result: str
    detail: str = ""


@dataclass(slots=True)
class Evaluation:
    policy_result: PolicyResult
    """With a refusal, its last step is the one that refused."""
    refusal: Refusal | None = None
    """Without its `reasons`."""
    notes: dict[str, Note] = field(default_factory=dict)
    """For explanations: what became of plug-ins, and of the step that refused."""


class ChainEvaluator:
    """Takes one request through the chain. Gates go first, so no plug-in is called while one is closed."""

    def __init__(self, context: Context, in_force: InForce, site: Site) -> None:
        self._world = context.world
        self._in_force = in_force
        self._site = site
        self._passed: tuple[object, Evaluation] | None = None
        """The last walk that met no refusal, with all that it rests on."""

    def stop(self, spec: RequestSpec) -> Evaluation | None:
        """The walk, if it ends before any plug-in is asked."""
        return self._stop(spec, self._in_force.rulebook.applying(spec))

    async def evaluation(self, spec: RequestSpec, consult: Consult) -> Evaluation:
        config, rulebook = self._in_force.config, self._in_force.rulebook
        entries = rulebook.applying(spec)
        if not rulebook.steady:
            return await self._evaluation(spec, config, entries, consult)
        preconditions = config, entries, self._site.version()
        if self._passed and self._passed[0] == preconditions:
            return self._passed[1]
        evaluation = await self._evaluation(spec, config, entries, consult)
        self._passed = None if evaluation.refusal else (preconditions, evaluation)
        return evaluation

    async def _evaluation(
        self, spec: RequestSpec, config: int, entries: list[CompiledPolicy], consult: Consult
    ) -> Evaluation:
        if stopped := self._stop(spec, entries):
            return stopped
        steps: list[PolicyOutcome] = []
        notes: dict[str, Note] = {}
        for entry in entries:
            if entry.kind == "filter" or entry.kind == "score":
                steps.append(PolicyOutcome(entry.name, entry.kind))
            elif entry.kind == "plugin":
                so_far = PolicyResult(config, tuple(step for step in steps if step.kind != "score"))
                try:
                    steps.append(PolicyOutcome(entry.name, "plugin", choices=await consult(entry, so_far)))
                except (PluginFailed, Unanswered) as error:
                    waiting = isinstance(error, Unanswered)
                    if waiting or entry.policy.on_error == "hold":
                        refusal = PolicyFailed(f"the plug-in {entry.name} {error}", policy=entry.name)
                        notes[entry.name] = Note("waiting", refusal.detail) if waiting else _note(refusal)
                        return _stopped(PolicyResult(config, tuple(steps)), entry, refusal, notes)
                    notes[entry.name] = Note("skipped", f"it {error}")
        return Evaluation(PolicyResult(config, tuple(steps)), None, notes)

    def _stop(self, spec: RequestSpec, entries: list[CompiledPolicy]) -> Evaluation | None:
        refusals = [(entry, refusal) for entry in entries if (refusal := self._refusal(entry, spec))]
        if not refusals:
            return None
        first, refusal = refusals[0]
        before = tuple(
            PolicyOutcome(each.name, "filter") for each in entries[: entries.index(first)] if each.kind == "filter"
        )
        notes = {entry.name: _note(each) for entry, each in refusals}
        return _stopped(PolicyResult(self._in_force.config, before), first, refusal, notes)

    def _refusal(self, entry: CompiledPolicy, spec: RequestSpec) -> Refusal | None:
        if entry.kind == "broken":
            return PolicyFailed(f"{entry.failure}; an admin must replace or delete it", policy=entry.name)
        if entry.kind == "gate":
            world = self._world
            status = self._site.gates.status(entry, spec, self._site.values(), world.wall_time(), world.now())
            if status.state == "closed":
                return GateClosed(f"the gate {entry.name} is closed: {status.detail}", policy=entry.name)
        elif entry.kind != "plugin" and entry.rule.reads_request:
            size, most = len(fingerprint(entry.rule.request_inputs(spec))), documents.REQUEST_BYTES_IN_HOST_RULE
            if size > most:
                detail = f"the {entry.kind} {entry.name} would read {size} bytes of this request; the limit is {most}"
                return PolicyFailed(detail, policy=entry.name)
        return None


def _note(refusal: Refusal) -> Note:
    return Note("closed" if isinstance(refusal, GateClosed) else "failed", refusal.detail)


def _stopped(so_far: PolicyResult, entry: CompiledPolicy, refusal: Refusal, notes: dict[str, Note]) -> Evaluation:
    return Evaluation(PolicyResult(so_far.config, (*so_far.steps, PolicyOutcome(entry.name, "closed"))), refusal, notes)


class PluginVerdict(Struct, frozen=True):
    policy: Policy
    choices: tuple[Choice, ...] = ()
    failure: str = ""

    def outcome(self) -> tuple[Choice, ...]:
        if self.failure:
            raise PluginFailed(self.failure)
        return self.choices


@dataclass(slots=True)
class Consultation:
    """One plug-in's answers about the members of one request, each asked for once."""

    inquiries: Inquiries
    plugins: Plugins
    spec: RequestSpec
    may_displace: bool
    """A request that may evict others, or outwait them, is offered occupied hosts when it finds no room."""
    dry_run: bool
    uncordoned: tuple[str, ...]
    said: dict[str, PluginVerdict] = field(default_factory=dict)

    async def consult(self, ring: Ring, entry: CompiledPolicy, so_far: PolicyResult) -> tuple[Choice, ...]:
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

    async def offered(self, ring: Ring, entry: CompiledPolicy, so_far: PolicyResult) -> list[list[str]]:
        """For each member. By the time that a person answers, other hosts will have room."""

        async def for_member(index: int) -> list[str]:
            async def eligible(*, occupied: bool) -> tuple[list[str], int]:
                inquiry = PolicyInquiry(ring.epoch, self.spec, so_far, index, occupied, self.uncordoned)
                found = await self.inquiries.eligible(ring, inquiry)
                return found.hosts, found.slots

            if entry.policy.timeout is not None:
                hosts, slots = await eligible(occupied=False)
                if slots >= self.spec.members[index].count or not self.may_displace:
                    return hosts
            return (await eligible(occupied=True))[0]

        return await gather_all(map(for_member, range(len(self.spec.members))))

    async def ask(self, entry: CompiledPolicy, offered: list[list[str]]) -> PluginVerdict:
        async def for_member(name: str, hosts: list[str]) -> Choice:
            question = PluginQuestion(entry.name, entry.policy, self.spec, name, hosts, self.dry_run)
            kept = await self.plugins.ask(question) if hosts else []  # An empty result stops the chain.
            return Choice(tuple(kept), tuple(sorted(set(hosts).difference(kept))))

        try:
            names = [member.name for member in self.spec.members]
            return PluginVerdict(entry.policy, tuple(await gather_all(map(for_member, names, offered))))
        except PluginFailed as error:
            return PluginVerdict(entry.policy, failure=error.detail)


def _stands(choice: Choice, offered: list[str]) -> bool:
    return set(offered).issuperset(choice.kept) if choice.kept or choice.dropped else not offered


_BACKOFF = Backoff(1.0, 30.0)
_DENIAL_SECONDS = 600.0
"""How long a plug-in without a timeout, behind which there may be a person, is left alone after it said no."""
_UNUSED_SECONDS = 4 * _BACKOFF.longest_seconds


@dataclass(slots=True)
class _CachedAnswers:
    """One request before one plug-in."""

    policy: Policy
    said: PluginVerdict | None = None
    asking: asyncio.Task[None] | None = None
    times_asked: int = 0
    ask_at: float = 0.0
    used_at: float = 0.0
    remind_at: float = 0.0

    def settle(self, said: PluginVerdict | None, now: float) -> None:
        self.times_asked += 1
        self.said, self.ask_at = said or self.said, now + _BACKOFF.after(self.times_asked)
        if said and self.policy.timeout is None and not said.failure:
            if all(choice.kept for choice in said.choices):
                self.ask_at = float("inf")
            elif any(choice.dropped for choice in said.choices):
                self.ask_at = now + _DENIAL_SECONDS
        self.remind_at = min(self.ask_at, now + _BACKOFF.longest_seconds)

    def close(self) -> None:
        if self.asking:
            self.asking.cancel()


@dataclass
class PluginCache:
    """On the leader: plug-ins' answers for requests that no client is waiting on.

    The queue never waits for a plug-in. It goes by the last answer, and is woken when a new one has come.
    """

    context: Context
    consultation: Callable[[RequestSpec], Consultation]
    on_answer: Callable[[str], None]
    _by_key: dict[str, dict[tuple[str, bytes], _CachedAnswers]] = field(default_factory=dict)

    async def consult(
        self, spec: RequestSpec, patience: float, entry: CompiledPolicy, so_far: PolicyResult
    ) -> tuple[Choice, ...]:
        case, now = self._case(spec, entry.name, entry.policy), self.context.world.now()
        if case.asking is None and now >= case.ask_at:
            case.asking = self.context.tasks.start(self._ask(case, spec, entry, so_far))
        if case.asking and patience:
            await asyncio.wait([case.asking], timeout=patience)
        if case.said is None:
            raise Unanswered("has not answered yet")
        return case.said.outcome()

    def take_over(self, spec: RequestSpec, said: Mapping[str, PluginVerdict]) -> None:
        """What the replica that received the request has heard."""
        for name, answer in said.items():
            self._case(spec, name, answer.policy).settle(answer, self.context.world.now())

    def forget(self, key: str) -> None:
        for case in self._by_key.pop(key, {}).values():
            case.close()

    def due(self, policies: Mapping[str, Policy]) -> Iterator[str]:
        """The plug-ins whose waiters should be looked at. A case that no look comes back to is dropped."""
        now = self.context.world.now()
        for key, cases in list(self._by_key.items()):
            for (name, content), case in list(cases.items()):
                if policies.get(name) != case.policy or now > case.used_at + _UNUSED_SECONDS:
                    cases.pop((name, content)).close()
                elif now >= case.remind_at:
                    case.remind_at = now + _BACKOFF.longest_seconds
                    yield name
            if not cases:
                del self._by_key[key]

    def _case(self, spec: RequestSpec, name: str, policy: Policy) -> _CachedAnswers:
        cases, key, now = self._by_key.setdefault(spec.key, {}), (name, fingerprint(spec)), self.context.world.now()
        if key in cases and cases[key].policy != policy:
            cases.pop(key).close()
        case = cases.setdefault(key, _CachedAnswers(policy, remind_at=now + _BACKOFF.longest_seconds))
        case.used_at = now
        return case

    async def _ask(self, case: _CachedAnswers, spec: RequestSpec, entry: CompiledPolicy, so_far: PolicyResult) -> None:
        said, before, consultation = None, case.said, self.consultation(spec)
        with contextlib.suppress(Fault):  # The ring or the policies have changed. The next look asks again.
            offered = await consultation.offered(self.context.membership.ring, entry, so_far)
            said = await consultation.ask(entry, offered)
        case.asking = None
        case.settle(said, self.context.world.now())
        if case.said != before:
            self.on_answer(entry.name)


class Growth(Struct, frozen=True):
    spec: RequestSpec
    """At its new size."""
    member: int
    hosts: list[str]


_PERMIT = Method("policy_permit_growth", Growth, Done)


async def permit_growth(context: Context, old: RequestRecord, new: RequestRecord) -> None:
    """Raises the refusal."""
    for index, (was, member) in enumerate(zip(old.spec.members, new.spec.members, strict=True)):
        grows = any(amount > was.resources.get(resource, 0) for resource, amount in member.resources.items())
        if grows or runs_longer(old.spec, new.spec):
            hosts = sorted({grant.host for grant in new.debits if grant.member == index})
            await context.link.call(context.name, _PERMIT, Growth(new.spec, index, hosts))


class Growths:
    """The policy check for resizes. Growth is new work on its hosts and must pass; shrinking is always allowed."""

    def __init__(
        self, context: Context, chain_evaluator: ChainEvaluator, inquiries: Inquiries, plugins: Plugins
    ) -> None:
        self._context = context
        self._chain_evaluator = chain_evaluator
        self._inquiries = inquiries
        self._plugins = plugins
        context.link.serve(_PERMIT, self._permit)

    async def _permit(self, growth: Growth) -> Done:
        ring = self._context.membership.ring
        evaluation = await self._chain_evaluator.evaluation(growth.spec, partial(self._consult, ring, growth))
        if evaluation.refusal:
            reasons = {evaluation.policy_result.steps[-1].cause: len(growth.hosts)}
            detail = f"{evaluation.refusal.detail}; the old size stands"
            raise type(evaluation.refusal)(detail, **evaluation.refusal.facts, reasons=reasons)
        await self._require_passing(ring, growth, evaluation.policy_result)
        return Done()

    async def _consult(
        self, ring: Ring, growth: Growth, entry: CompiledPolicy, so_far: PolicyResult
    ) -> tuple[Choice, ...]:
        await self._require_passing(ring, growth, so_far)
        if entry.policy.timeout is None:
            raise Unanswered("has no timeout, and a resize cannot wait")
        member = growth.spec.members[growth.member].name
        kept = await self._plugins.ask(PluginQuestion(entry.name, entry.policy, growth.spec, member, growth.hosts))
        return (Choice(tuple(kept)),)

    async def _require_passing(self, ring: Ring, growth: Growth, policy_result: PolicyResult) -> None:
        for step in policy_result.steps:
            if step.kind != "score":
                passing = await self._passing(ring, growth.spec, policy_result.config, step)
                if failing := sorted(set(growth.hosts).difference(passing)):
                    detail = f"the policy {step.policy} rules out host {failing[0]}; the old size stands"
                    raise NoRoom(detail, reasons={step.cause: len(failing)})

    async def _passing(self, ring: Ring, spec: RequestSpec, config: int, step: PolicyOutcome) -> tuple[str, ...]:
        if step.kind == "plugin":
            return step.choices[0].kept
        return (await self._inquiries.filled_in(ring, spec, config, step)).hosts or ()
