"""Suggestions that make a refused request fit, and its fewest members and constraints that are still refused.

Invariant: no suggestion is given before a dry run has placed it.
"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct

from coordinator.explain import relaxations
from coordinator.explain.dry_runs import DryRunner, Trial, fewest, highest, part_of, without_wishes
from coordinator.explain.phrases import by_evicting, quoted
from coordinator.explain.relaxations import Relaxation
from scheduler.model.names import listed
from scheduler.model.requests import Constraint, Member, RequestSpec


class ConflictingSubset(Struct, frozen=True):
    text: str
    members: tuple[str, ...]
    constraints: tuple[int, ...]
    """Indices into the request's."""
    minimal: bool
    """Whether it was seen to fit without each one of them."""


async def find_conflict(prober: DryRunner, spec: RequestSpec) -> ConflictingSubset:
    """`spec` is proven not to fit."""
    bare = without_wishes(spec)

    async def verdict(parts: list[str | int]) -> bool | None:
        names, indices = _split(parts)
        if not names:
            return True
        return await prober.verdict(Trial(part_of(bare, set(names), (spec.constraints[index] for index in indices))))

    async def refused(parts: list[str | int]) -> bool:
        return await verdict(parts) is False

    # Constraints come last, and so go first: they are not blamed where room is lacking anyway.
    parts: list[str | int] = [member.name for member in spec.members]
    parts += [index for index, constraint in enumerate(spec.constraints) if not constraint.soft]
    parts = await fewest(refused, parts, prober.has_time)
    minimal = True
    for part in parts:
        minimal = minimal and await verdict([other for other in parts if other != part]) is True
    names, indices = _split(parts)
    return ConflictingSubset(_text(spec, names, indices), names, indices, minimal)


def _split(parts: list[str | int]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    return tuple(part for part in parts if isinstance(part, str)), tuple(
        part for part in parts if isinstance(part, int)
    )


def _text(spec: RequestSpec, names: tuple[str, ...], indices: tuple[int, ...]) -> str:
    subject = f"{names[0]} does not fit" if len(names) == 1 else f"{listed(names)} do not fit together"
    if indices:
        return f"{subject} under {listed([quoted(spec.constraints[index]) for index in indices])}"
    return f"{subject} even on its own" if len(names) == 1 and len(spec.members) > 1 else subject


MOST_SUGGESTIONS = 10
_PROBES_TO_SPARE_HOSTS = 60


class Suggestion(NamedTuple):
    size: float
    kind: str
    text: str
    trial: Trial


async def suggest(
    prober: DryRunner, spec: RequestSpec, conflict: ConflictingSubset | None, cordoned: Sequence[str]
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
    """The search for the smallest relaxations that make one request fit."""

    def __init__(self, prober: DryRunner, spec: RequestSpec, cordoned: tuple[str, ...]) -> None:
        self._prober = prober
        self._spec = spec
        self._cordoned = cordoned

    async def single_changes(
        self, members: list[Member], constraints: list[Constraint]
    ) -> AsyncIterator[Suggestion | None]:
        """The most telling first, in case the time runs out."""
        spec = self._spec
        if len(members) > 1:
            yield await self._turn(relaxations.scale_relaxation(spec, members))
        for constraint in constraints:
            yield await self._turn(relaxations.constraint_relaxation(spec, constraint))
        if self._cordoned and await self._fits(Trial(spec, self._cordoned)):
            trial = await self._spare_hosts(spec)
            size = len(trial.uncordoned) / (len(trial.uncordoned) + 9)
            yield await self._confirmed(Suggestion(size, "uncordon", f"fits {_if_uncordoned(trial)}", trial))
        for member in members:
            if not self._prober.has_time():
                return
            yield await self._turn(relaxations.count_relaxation(spec, member)) or await self._turn(
                relaxations.member_relaxation(spec, member)
            )
            for relaxation in (
                *relaxations.amount_relaxations(spec, member),
                *relaxations.rule_relaxations(spec, member),
            ):
                yield await self._turn(relaxation)

    async def several_changes(self, constraints: list[Constraint]) -> Suggestion | None:
        """Loosen everything, then take back as much as still fits: rules first, then amounts, and counts last."""
        spec = self._spec
        if not self._prober.has_time():
            return None
        every = [relaxation for member in spec.members for relaxation in relaxations.rule_relaxations(spec, member)]
        every += [relaxations.constraint_relaxation(spec, constraint) for constraint in constraints]
        every += [relaxation for member in spec.members for relaxation in relaxations.amount_relaxations(spec, member)]
        every += [relaxations.count_relaxation(spec, member) for member in spec.members if member.count > 1]
        settings = {at: relaxation.settings[0] for at, relaxation in enumerate(every)}

        def trial_of(chosen: dict[int, int]) -> Trial:
            trial = Trial(spec, self._cordoned)
            for at, setting in chosen.items():
                trial = every[at].turned(trial, setting)
            return trial

        async def fits_at(at: int, level: int) -> bool:
            return await self._fits(trial_of(settings | {at: every[at].settings[level]}))

        if not await self._fits(trial_of(settings)):
            return None
        for at, relaxation in enumerate(every):
            if not self._prober.has_time():
                return None
            if await self._fits(trial_of({other: each for other, each in settings.items() if other != at})):
                del settings[at]
            else:
                settings[at] = relaxation.settings[await highest(partial(fits_at, at), 0, len(relaxation.settings) - 1)]
        trial = await self._spare_hosts(trial_of(settings).spec)
        clauses = [every[at].clause(setting) for at, setting in settings.items()]
        clauses += [_if_uncordoned(trial)] if trial.uncordoned else []
        return await self._confirmed(Suggestion(0, "several", f"fits {listed(clauses)}", trial)) if clauses else None

    async def _turn(self, relaxation: Relaxation) -> Suggestion | None:
        async def fits(level: int) -> bool:
            return await self._fits(relaxation.turned(Trial(self._spec), relaxation.settings[level]))

        if not relaxation.settings or not await fits(0):
            return None
        setting = relaxation.settings[await highest(fits, 0, len(relaxation.settings) - 1)]
        text = f"fits {relaxation.clause(setting)}"
        if relaxation.kind == "count" and len(self._spec.members) == 1:
            text = f"{setting:,} of {self._spec.instances:,} {'fits' if setting == 1 else 'fit'}"
        trial = relaxation.turned(Trial(self._spec), setting)
        return await self._confirmed(Suggestion(relaxation.size(setting), relaxation.kind, text, trial))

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
