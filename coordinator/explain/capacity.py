"""How many more copies of a request fit. Counting settles it for identical instances; for a set, dry runs do."""

from collections import Counter
from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from coordinator.explain.census import Census, MemberRoom
from coordinator.explain.edits import Trial, copies_of, most_copies, without_wishes
from coordinator.explain.probes import Prober
from coordinator.explain.room import LARGEST_SUM, MANY
from coordinator.explain.searches import highest
from scheduler import limits
from scheduler.charges import QUOTA, Headroom, depends_on_hosts
from scheduler.fit import NUMA
from scheduler.requests import RequestSpec

_CONSTRAINTS, _PACKING = "constraints", "packing"
_SHARE_OF_ONE_PROBE = 0.2  # This search needs few.
_RUNNING_OUT = ("resource", "pool")


class Capacity(Struct, frozen=True):
    fits: int
    exact: bool
    at_most: int | None
    limited_by: str | None
    detail: str
    members: list[MemberRoom]
    cut_short: bool


async def count_copies(prober: Prober, spec: RequestSpec, census: Census, headroom: Headroom) -> Capacity:
    spec = without_wishes(spec)
    most, cause = min(_ceilings(spec, census, headroom), key=lambda ceiling: ceiling[0])
    endless = (most + 1) * spec.instances > MANY
    if endless and (not spec.constraints or _is_identical_instances(spec)):
        detail = "Nothing that it asks for runs out."
        return Capacity(MANY // spec.instances, False, None, None, detail, census.members, False)
    countable = _is_identical_instances(spec) and not depends_on_hosts(headroom.quota, spec)
    fits = min(census.bounds[0].least // spec.instances, most) if countable else 0
    if fits < most:
        fits, refused = await _search(prober, spec, fits, most)
        if refused is not None and prober.is_over_quota(Trial(copies_of(spec, refused))):
            most, cause = refused - 1, QUOTA
        elif refused is not None:
            most, cause = refused - 1, await _obstacle(prober, spec, refused, cause)
        elif endless:
            detail = f"At least {fits:,} more fit. Only its constraints could set a limit."
            return Capacity(fits, False, None, None, detail, census.members, prober.cut_short)
    exact = fits == most
    detail = _sentence(spec, fits, most, cause)
    return Capacity(fits, exact, most, cause, detail, census.members, prober.cut_short and not exact)


def _is_identical_instances(spec: RequestSpec) -> bool:
    """A rule of its own cannot bind a lone instance, except to hosts with the label, and the census counts that."""
    unbound = all(spec.instances == 1 and rule.limit and not rule.group for rule in spec.constraints)
    return len(spec.members) == 1 and unbound


def _ceilings(spec: RequestSpec, census: Census, headroom: Headroom) -> Iterator[tuple[int, str | None]]:
    """Numbers of copies that cannot be passed, each with its cause."""
    demand, shared = Counter[str](), Counter[str]()
    for member, room, bounds in zip(spec.members, census.members, census.bounds, strict=True):
        yield bounds.most // member.count, _main_cause(room)
        demand.update({resource: amount * member.count for resource, amount in member.resources.items()})
        shared.update({resource: amount * member.count for resource, amount in member.shared.items()})
    for resource, amount in demand.items():
        if (free := census.free.get(resource, 0)) < LARGEST_SUM:
            yield free // amount, f"resource:{resource}"
    for resource, amount in shared.items():
        yield sum(pool.free(resource) for pool in census.around.pools) // amount, f"pool:{resource}"
    for resource, amount in (demand + shared).items():
        if resource in headroom.quota:
            yield max(headroom.quota[resource] - headroom.used.get(resource, 0), 0) // amount, QUOTA


def _main_cause(room: MemberRoom) -> str | None:
    """What fills the most hosts. If none has room, what stops those that come nearest."""
    nearest = {
        cause: hosts for cause, hosts in room.reasons.items() if cause not in ("where", "taint", "tenant", "cordoned")
    }
    causes = room.limits if room.hosts else nearest or room.reasons
    return max(causes, key=causes.__getitem__, default=None)


async def _search(prober: Prober, spec: RequestSpec, known: int, most: int) -> tuple[int, int | None]:
    """The most copies that were seen to fit, and the fewest that were proven not to."""
    most, refused = min(most, most_copies(spec, limits.INSTANCES, limits.MEMBERS)), []

    async def fit(copies: int) -> bool:
        trial = Trial(copies_of(spec, copies))
        verdict = await prober.verdict(trial, _SHARE_OF_ONE_PROBE) if prober.has_time() else None
        refused.extend([copies] if verdict is False or prober.is_over_quota(trial) else [])
        return verdict is True and not prober.victims(trial)  # Only free room counts.

    # Doubling first leaves a useful figure when the large trials turn out too slow.
    while known < most and await fit(more := min(max(2 * known, 1), most)):
        known = more
    return await highest(fit, known, min(2 * known - 1, most)), min(refused, default=None)


async def _obstacle(prober: Prober, spec: RequestSpec, copies: int, scarcest: str | None) -> str | None:
    """Why these copies were refused, though the sums allow them."""
    if not spec.constraints:
        return _PACKING
    unbound = await prober.verdict(Trial(copies_of(replace(spec, constraints=()), copies)))
    return {True: _CONSTRAINTS, False: _PACKING, None: scarcest}[unbound]


def _sentence(spec: RequestSpec, fits: int, most: int, cause: str | None) -> str:
    noun = "instance" if spec.instances == 1 else "such request"
    text = f"{fits:,} more {noun} fits" if fits == 1 else f"{fits:,} more {noun}s fit"
    if fits and spec.instances > 1:
        text += f" ({fits * spec.instances:,} instances)"
    text = f"Exactly {text}." if fits == most else f"At least {text}: this is a lower bound, and at most {most:,} can."
    if not most:
        text = "No more fit."
    kind, _, subject = (cause or "").partition(":")
    if kind in _RUNNING_OUT:
        whose = "The pools' " if kind == "pool" else "The hosts' "
        return f"{text} {whose}{subject} {'runs out first' if fits == most else 'is the scarcest'}."
    sentences = {
        "": "The cluster has no hosts." if not most else "",
        QUOTA: "The tenant's quota runs out first.",
        NUMA: "Room within NUMA cells runs out first.",
        _CONSTRAINTS: "The constraints allow no more, though there is room without them.",
        _PACKING: "The room that is left is in pieces too small for another.",
    }
    return f"{text} {sentences.get(kind, f'Hosts are ruled out by {cause}.')}".rstrip()
