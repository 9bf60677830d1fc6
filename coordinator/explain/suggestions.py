"""The smallest changes that make a refused request fit. None is given out before a dry run has placed it."""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from coordinator.explain import knobs
from coordinator.explain.conflicts import Conflict
from coordinator.explain.edits import Trial, without_wishes
from coordinator.explain.knobs import Knob
from coordinator.explain.phrases import by_evicting, listed
from coordinator.explain.probes import Prober
from coordinator.explain.searches import fewest, highest
from scheduler.requests import Constraint, Member, RequestSpec

MOST_SUGGESTIONS = 10
_PROBES_TO_SPARE_HOSTS = 60


class Suggestion(NamedTuple):
    size: float
    kind: str
    text: str
    trial: Trial


async def suggest(
    prober: Prober, spec: RequestSpec, conflict: Conflict | None, cordoned: Sequence[str]
) -> list[Suggestion]:
    """The smallest first. `cordoned` hosts would have room for some member, and the roomiest lead."""
    search = _Search(prober, spec, tuple(cordoned))
    members, constraints = list(spec.members), [each for each in spec.constraints if not each.soft]
    if conflict:  # One change alone helps only if it touches the conflict.
        suspects = [member for member in members if member.name in conflict.members]
        single = search.single_changes(suspects, [spec.constraints[index] for index in conflict.constraints])
    else:
        single = search.single_changes(members, constraints)
    found = [each async for each in single if each]
    if all(each.kind == "member" for each in found) and (several := await search.several_changes(constraints)):
        found.append(several)
    distinct = [each for at, each in enumerate(found) if all(each.trial != other.trial for other in found[:at])]
    return sorted(distinct, key=lambda each: each.size)[:MOST_SUGGESTIONS]


class _Search:
    def __init__(self, prober: Prober, spec: RequestSpec, cordoned: tuple[str, ...]) -> None:
        self._prober = prober
        self._spec = spec
        self._cordoned = cordoned

    async def single_changes(
        self, members: list[Member], constraints: list[Constraint]
    ) -> AsyncIterator[Suggestion | None]:
        """The most telling first, in case the time runs out."""
        spec = self._spec
        if len(members) > 1:
            yield await self._turn(knobs.scale_knob(members))
        for constraint in constraints:
            yield await self._turn(knobs.constraint_knob(spec, constraint))
        if self._cordoned and await self._fits(Trial(spec, self._cordoned)):
            trial = await self._spare_hosts(spec)
            size = len(trial.uncordoned) / (len(trial.uncordoned) + 9)
            yield await self._confirmed(Suggestion(size, "uncordon", f"fits {_if_uncordoned(trial)}", trial))
        for member in members:
            if not self._prober.has_time():
                return
            yield await self._turn(knobs.count_knob(spec, member)) or await self._turn(knobs.member_knob(spec, member))
            for knob in (*knobs.amount_knobs(spec, member), *knobs.rule_knobs(spec, member)):
                yield await self._turn(knob)

    async def several_changes(self, constraints: list[Constraint]) -> Suggestion | None:
        """Loosen everything, then take back as much as still fits: rules first, then amounts, and counts last."""
        spec = self._spec
        if not self._prober.has_time():
            return None
        every = [knob for member in spec.members for knob in knobs.rule_knobs(spec, member)]
        every += [knobs.constraint_knob(spec, constraint) for constraint in constraints]
        every += [knob for member in spec.members for knob in knobs.amount_knobs(spec, member)]
        every += [knobs.count_knob(spec, member) for member in spec.members if member.count > 1]
        settings = {at: knob.settings[0] for at, knob in enumerate(every)}

        def trial_of(chosen: dict[int, int]) -> Trial:
            trial = Trial(spec, self._cordoned)
            for at, setting in chosen.items():
                trial = every[at].turned(trial, setting)
            return trial

        async def fits_at(at: int, level: int) -> bool:
            return await self._fits(trial_of(settings | {at: every[at].settings[level]}))

        if not await self._fits(trial_of(settings)):
            return None
        for at, knob in enumerate(every):
            if not self._prober.has_time():
                return None
            if await self._fits(trial_of({other: each for other, each in settings.items() if other != at})):
                del settings[at]
            else:
                settings[at] = knob.settings[await highest(partial(fits_at, at), 0, len(knob.settings) - 1)]
        trial = await self._spare_hosts(trial_of(settings).spec)
        clauses = [every[at].clause(setting) for at, setting in settings.items()]
        clauses += [_if_uncordoned(trial)] if trial.uncordoned else []
        return await self._confirmed(Suggestion(0, "several", f"fits {listed(clauses)}", trial)) if clauses else None

    async def _turn(self, knob: Knob) -> Suggestion | None:
        async def fits(level: int) -> bool:
            return await self._fits(knob.turned(Trial(self._spec), knob.settings[level]))

        if not knob.settings or not await fits(0):
            return None
        setting = knob.settings[await highest(fits, 0, len(knob.settings) - 1)]
        text = f"fits {knob.clause(setting)}"
        if knob.kind == "count" and len(self._spec.members) == 1:
            text = f"{setting:,} of {self._spec.instances:,} {'fits' if setting == 1 else 'fit'}"
        trial = knob.turned(Trial(self._spec), setting)
        return await self._confirmed(Suggestion(knob.size(setting), knob.kind, text, trial))

    async def _spare_hosts(self, spec: RequestSpec) -> Trial:
        """It fits with all the cordoned hosts. Find few that are enough."""
        hosts = self._cordoned

        async def fits_with(some: Sequence[str]) -> bool:
            return await self._fits(Trial(spec, tuple(some)))

        spare = await highest(lambda spare: fits_with(hosts[: len(hosts) - spare]), 0, len(hosts))
        last_probe = self._prober.probes + _PROBES_TO_SPARE_HOSTS
        needed = await fewest(
            fits_with, hosts[: len(hosts) - spare], lambda: self._prober.probes < last_probe and self._prober.has_time()
        )
        return Trial(spec, tuple(needed))

    async def _fits(self, trial: Trial) -> bool:
        return await self._prober.fits(Trial(without_wishes(trial.spec), trial.uncordoned))

    async def _confirmed(self, suggestion: Suggestion) -> Suggestion | None:
        """The search left wishes out, so try the very request that is suggested."""
        had_demand = {member.name for member in self._spec.members if member.resources}
        if any(member.name in had_demand and not member.resources for member in suggestion.trial.spec.members):
            return None  # That an instance fits if it asks for nothing is no help.
        if not await self._prober.fits(suggestion.trial):
            return None
        return suggestion._replace(text=suggestion.text + by_evicting(self._prober.victims(suggestion.trial)))


def _if_uncordoned(trial: Trial) -> str:
    return f"if {listed(sorted(trial.uncordoned))} {'is' if len(trial.uncordoned) == 1 else 'are'} uncordoned"
