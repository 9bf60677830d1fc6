"""Take one request through the chain. Gates go first, so that no plug-in is troubled while one is closed."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec import Struct

from coordinator.context import Context
from coordinator.policy.in_force import InForce
from coordinator.policy.plugins import PluginFailed
from coordinator.policy.site import Site
from scheduler.errors import GateClosed, PolicyFailed, Refusal
from scheduler.policy import limits
from scheduler.policy.rulebook import Entry
from scheduler.policy.rules import fingerprint
from scheduler.requests import RequestSpec
from scheduler.screening import Choice, Screening, Step

Consult = Callable[[Entry, Screening], Awaitable[tuple[Choice, ...]]]
"""Gets a plug-in's choices among the hosts that pass a screening. Raises `PluginFailed` or `Unanswered`."""


class Unanswered(Exception):
    """A plug-in's answer is not to be had yet. The text completes "the plug-in NAME ..."."""


class Note(Struct, frozen=True):
    result: str
    detail: str = ""


@dataclass(slots=True)
class Walk:
    screening: Screening
    """With a refusal, its last step is the one that refused."""
    refusal: Refusal | None = None
    """Without its `reasons`."""
    notes: dict[str, Note] = field(default_factory=dict)
    """For explanations: what became of plug-ins, and of the step that refused."""


class Walker:
    def __init__(self, context: Context, in_force: InForce, site: Site) -> None:
        self._world = context.world
        self._in_force = in_force
        self._site = site
        self._passed: tuple[object, Walk] | None = None
        """The last walk that met no refusal, with all that it rests on."""

    def stop(self, spec: RequestSpec) -> Walk | None:
        """The walk, if it ends before any plug-in is asked."""
        return self._stop(spec, self._in_force.rulebook.applying(spec))

    async def walk(self, spec: RequestSpec, consult: Consult) -> Walk:
        config, rulebook = self._in_force.config, self._in_force.rulebook
        entries = rulebook.applying(spec)
        if not rulebook.steady:
            return await self._walk(spec, config, entries, consult)
        premises = config, entries, self._site.version()
        if self._passed and self._passed[0] == premises:
            return self._passed[1]
        walk = await self._walk(spec, config, entries, consult)
        self._passed = None if walk.refusal else (premises, walk)
        return walk

    async def _walk(self, spec: RequestSpec, config: int, entries: list[Entry], consult: Consult) -> Walk:
        if stopped := self._stop(spec, entries):
            return stopped
        steps: list[Step] = []
        notes: dict[str, Note] = {}
        for entry in entries:
            if entry.kind == "filter" or entry.kind == "score":
                steps.append(Step(entry.name, entry.kind))
            elif entry.kind == "plugin":
                so_far = Screening(config, tuple(step for step in steps if step.kind != "score"))
                try:
                    steps.append(Step(entry.name, "plugin", choices=await consult(entry, so_far)))
                except (PluginFailed, Unanswered) as error:
                    waiting = isinstance(error, Unanswered)
                    if waiting or entry.policy.on_error == "hold":
                        refusal = PolicyFailed(f"the plug-in {entry.name} {error}", policy=entry.name)
                        notes[entry.name] = Note("waiting", refusal.detail) if waiting else _note(refusal)
                        return _stopped(Screening(config, tuple(steps)), entry, refusal, notes)
                    notes[entry.name] = Note("skipped", f"it {error}")
        return Walk(Screening(config, tuple(steps)), None, notes)

    def _stop(self, spec: RequestSpec, entries: list[Entry]) -> Walk | None:
        refusals = [(entry, refusal) for entry in entries if (refusal := self._refusal(entry, spec))]
        if not refusals:
            return None
        first, refusal = refusals[0]
        before = tuple(Step(each.name, "filter") for each in entries[: entries.index(first)] if each.kind == "filter")
        notes = {entry.name: _note(each) for entry, each in refusals}
        return _stopped(Screening(self._in_force.config, before), first, refusal, notes)

    def _refusal(self, entry: Entry, spec: RequestSpec) -> Refusal | None:
        if entry.kind == "broken":
            return PolicyFailed(f"{entry.failure}; an admin must replace or delete it", policy=entry.name)
        if entry.kind == "gate":
            world = self._world
            status = self._site.gates.status(entry, spec, self._site.values(), world.wall_time(), world.now())
            if status.state == "closed":
                return GateClosed(f"the gate {entry.name} is closed: {status.detail}", policy=entry.name)
        elif entry.kind != "plugin" and entry.rule.reads_request:
            size, most = len(fingerprint(entry.rule.request_inputs(spec))), limits.REQUEST_BYTES_IN_HOST_RULE
            if size > most:
                detail = f"the {entry.kind} {entry.name} would read {size} bytes of this request; the limit is {most}"
                return PolicyFailed(detail, policy=entry.name)
        return None


def _note(refusal: Refusal) -> Note:
    return Note("closed" if isinstance(refusal, GateClosed) else "failed", refusal.detail)


def _stopped(so_far: Screening, entry: Entry, refusal: Refusal, notes: dict[str, Note]) -> Walk:
    return Walk(Screening(so_far.config, (*so_far.steps, Step(entry.name, "closed"))), refusal, notes)
