"""Dry runs of variants of a request, and searches over them, within one call's time.

Invariant: what a search returns has passed its test, even if the test is not monotonic.
"""

import asyncio
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ring.world import World
from scheduler.model.errors import GroupConflict, NeverFits, NoRoom, OverQuota, Refusal, TooLarge, Undecided
from scheduler.model.requests import Constraint, Member, RequestRecord, RequestSpec


class Trial(Struct, frozen=True):
    """What a dry run is asked: this request, if these hosts were uncordoned."""

    spec: RequestSpec
    uncordoned: tuple[str, ...] = ()


def with_member(spec: RequestSpec, name: str, **changes: Any) -> RequestSpec:
    return replace(
        spec, members=tuple(replace(each, **changes) if each.name == name else each for each in spec.members)
    )


def member_named(spec: RequestSpec, name: str) -> Member:
    return next(member for member in spec.members if member.name == name)


def part_of(spec: RequestSpec, members: Collection[str], constraints: Iterable[Constraint]) -> RequestSpec:
    """Only these members, under as much of these constraints as binds them."""
    narrowed = (_narrowed(constraint, members) for constraint in constraints)
    return replace(
        spec,
        members=tuple(member for member in spec.members if member.name in members),
        constraints=tuple(dict.fromkeys(filter(None, narrowed))),
    )


def without_wishes(spec: RequestSpec) -> RequestSpec:
    """It fits exactly when `spec` does, and is decided sooner."""
    return replace(
        spec,
        members=tuple(replace(member, prefer=(), image="") for member in spec.members),
        constraints=tuple(constraint for constraint in spec.constraints if not constraint.soft),
    )


def copies_of(spec: RequestSpec, copies: int) -> RequestSpec:
    """One request that fits exactly when so many like `spec` do. Each keeps its own rules, and all share a group's."""
    own = [constraint for constraint in spec.constraints if not constraint.group]
    if not own or copies == 1:
        return replace(spec, members=tuple(replace(member, count=member.count * copies) for member in spec.members))
    names = [member.name for member in spec.members]

    def in_copies(members: Iterable[str], numbers: Iterable[int]) -> tuple[str, ...]:
        return tuple(sorted(f"{name}:{number}" for number in numbers for name in members))

    constraints = [
        replace(each, between=in_copies(each.between, [copy]))
        if each.between
        else replace(each, members=in_copies(each.members or names, [copy]))
        for each in own
        for copy in range(copies)
    ]
    constraints += [
        replace(each, members=in_copies(each.members, range(copies))) for each in spec.constraints if each.group
    ]
    members = (replace(each, name=f"{each.name}:{copy}") for copy in range(copies) for each in spec.members)
    return replace(spec, members=tuple(members), constraints=tuple(constraints))


def most_copies(spec: RequestSpec, instances: int, members: int) -> int:
    """How many `copies_of` can put into one request of that size."""
    own = [constraint for constraint in spec.constraints if not constraint.group]
    if not own:
        return instances // spec.instances
    if any(constraint.group and constraint.between for constraint in spec.constraints):
        return 1  # A side of `between` is one member, and the copies' members have names of their own.
    return max(min(instances // spec.instances, members // max(len(spec.members), len(own))), 1)


def _narrowed(constraint: Constraint, members: Collection[str]) -> Constraint | None:
    if constraint.between:
        present = sum(name in members for name in constraint.between)
        return constraint if present >= (1 if constraint.group else 2) else None
    if not constraint.members:
        return constraint
    kept = tuple(name for name in constraint.members if name in members)
    return replace(constraint, members=kept) if kept else None


DryRun = Callable[[Trial, float | None], Awaitable[RequestRecord]]
"""Takes the seconds for its search, or None for as many as a real request gets."""

_SHARE_OF_ONE_PROBE = 0.05


class DryRunner:
    """Runs the dry runs of one call, within its time budget."""

    def __init__(self, dry_run: DryRun, world: World, budget_seconds: float) -> None:
        self._dry_run = dry_run
        self._world = world
        self._deadline = world.now() + budget_seconds
        self._budget_seconds = budget_seconds
        self._known: dict[bytes, bool | None] = {}
        self._evicting: dict[bytes, int] = {}
        self._over_quota: set[bytes] = set()
        self.probes = 0
        self.cut_short = False
        """Whether more time might have changed an answer."""

    def has_time(self) -> bool:
        in_time = self._world.now() < self._deadline
        self.cut_short |= not in_time
        return in_time

    @contextmanager
    def using(self, share: float) -> Iterator[None]:
        """Allow only this share of the time that is left."""
        deadline, now = self._deadline, self._world.now()
        self._deadline = now + (deadline - now) * share
        try:
            yield
        finally:
            self._deadline = deadline

    async def answer(self, trial: Trial, seconds: float | None = None) -> RequestRecord | Refusal:
        try:
            if self.has_time():
                async with asyncio.timeout(self._deadline - self._world.now()):
                    self.probes += 1
                    return await self._dry_run(trial, seconds)
        except Refusal as refusal:
            self.cut_short |= isinstance(refusal, Undecided)
            return refusal
        except TimeoutError:
            self.cut_short = True
        return Undecided("the budget ran out before the search did")

    async def verdict(self, trial: Trial, share: float = _SHARE_OF_ONE_PROBE) -> bool | None:
        """True if it fits, False if that is disproven, None otherwise. It may search for this share of the budget."""
        key = msgspec.msgpack.encode(trial)
        if key in self._known:
            return self._known[key]
        try:
            answer = await self.answer(trial, self._budget_seconds * share)
        except (GroupConflict, TooLarge):
            return None
        if isinstance(answer, OverQuota):
            self._over_quota.add(key)
        if isinstance(answer, Refusal) and not isinstance(answer, NoRoom | NeverFits):
            return None
        if isinstance(answer, RequestRecord) and answer.evicts:
            self._evicting[key] = len(answer.evicts)
        self._known[key] = fits = isinstance(answer, RequestRecord)
        return fits

    def is_over_quota(self, trial: Trial) -> bool:
        """Whether a trial was seen to be refused for that."""
        return msgspec.msgpack.encode(trial) in self._over_quota

    def victims(self, trial: Trial) -> int:
        """How many requests a trial that was seen to fit would evict."""
        return self._evicting.get(msgspec.msgpack.encode(trial), 0)

    async def fits(self, trial: Trial) -> bool:
        return await self.verdict(trial) is True


T = TypeVar("T")


async def highest(passes: Callable[[int], Awaitable[bool]], known: int, most: int) -> int:
    """The highest number up to `most` that passes. `known` does."""
    while known < most:
        middle = (known + most + 1) // 2
        if await passes(middle):
            known = middle
        else:
            most = middle - 1
    return known


async def fewest(
    passes: Callable[[list[T]], Awaitable[bool]], items: Sequence[T], go_on: Callable[[], bool]
) -> list[T]:
    """A part of `items`, which pass, that passes and has none to spare. Later items are given up first.

    Whole runs are left out while that works, so a few that matter among many are found in few tests.
    """
    kept, run = list(items), len(items)
    while run > 1:
        run, end = (run + 1) // 2, len(kept)
        while end > 0 and go_on():
            start = max(end - run, 0)
            rest = kept[:start] + kept[end:]
            if rest and await passes(rest):
                kept = rest
            end = start
    return kept
