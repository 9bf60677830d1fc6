"""The fewest members and constraints of a refused request that are still refused."""

from msgspec import Struct

from coordinator.explain.edits import Trial, part_of, without_wishes
from coordinator.explain.phrases import listed, quoted
from coordinator.explain.probes import Prober
from coordinator.explain.searches import fewest
from scheduler.requests import RequestSpec


class Conflict(Struct, frozen=True):
    text: str
    members: tuple[str, ...]
    constraints: tuple[int, ...]
    """Indices into the request's."""
    minimal: bool
    """Whether it was seen to fit without each one of them."""


async def find_conflict(prober: Prober, spec: RequestSpec) -> Conflict:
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
    return Conflict(_text(spec, names, indices), names, indices, minimal)


def _split(parts: list[str | int]) -> tuple[tuple[str, ...], tuple[int, ...]]:
    return tuple(part for part in parts if isinstance(part, str)), tuple(
        part for part in parts if isinstance(part, int)
    )


def _text(spec: RequestSpec, names: tuple[str, ...], indices: tuple[int, ...]) -> str:
    subject = f"{names[0]} does not fit" if len(names) == 1 else f"{listed(names)} do not fit together"
    if indices:
        return f"{subject} under {listed([quoted(spec.constraints[index]) for index in indices])}"
    return f"{subject} even on its own" if len(names) == 1 and len(spec.members) > 1 else subject
