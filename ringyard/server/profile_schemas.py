"""Phases, named profiles and reports of usage, as users write and see them. Light to import."""

from decimal import Decimal
from typing import Annotated, Any

from coordinator.profiles import learning
from coordinator.profiles.learning import Learned, Run, Sample
from coordinator.profiles.sizing import Named
from ringyard.server.decoding import Body, decode, join
from ringyard.server.fields import AmountMap, Duration, DurationOrNone, Key, Name, bounded
from scheduler import limits
from scheduler.amounts import (
    WHOLE,
    Amounts,
    above_zero,
    as_demand,
    from_thousandths,
    parse_amount,
    parse_amounts,
    parse_measured,
    to_numbers,
)
from scheduler.durations import parse_duration
from scheduler.errors import Invalid, TooLarge
from scheduler.names import check_key, shown
from scheduler.phases import PHASES_IN_MEMBER, Phase
from scheduler.requests import Member

SAMPLES = 10_000
_RUN_CHARS = 600
_LARGEST_MARGIN = 10 * WHOLE


class PhaseBody(Body):
    duration: DurationOrNone = None
    """Every phase but the last has one."""
    resources: AmountMap = {}
    shared: AmountMap = {}


class ProfileBody(Body):
    name: Name | None = None
    resources: AmountMap = {}
    shared: AmountMap = {}
    phases: Annotated[list[PhaseBody], bounded(minItems=1, maxItems=PHASES_IN_MEMBER)] | None = None


class SampleBody(Body):
    at: Duration
    """Since the run began."""
    used: AmountMap


class ReportBody(Body, kw_only=True):
    run: Key
    """Names the run, so that a report that is sent again counts once."""
    asked: AmountMap = {}
    samples: Annotated[list[SampleBody], bounded(minItems=1, maxItems=SAMPLES)]


def parse_phases(
    bodies: list[PhaseBody], resources: dict[str, Any], shared: dict[str, Any], field: str
) -> tuple[Phase, ...]:
    """`resources` and `shared` hold in every phase that does not name them; `field` is that of what has them."""
    if not bodies:
        raise Invalid(f"{join(field, 'phases')}: the list is empty")
    if len(bodies) > PHASES_IN_MEMBER:
        raise TooLarge(f"{join(field, 'phases')}: {len(bodies)} phases; the limit is {PHASES_IN_MEMBER}")
    from_host = parse_amounts(resources, join(field, "resources"))
    from_pools = parse_amounts(shared, join(field, "shared"))
    phases = []
    for index, body in enumerate(bodies):
        place = join(field, f"phases[{index}]")
        phases.append(
            Phase(
                as_demand(_over(from_host, body.resources, f"{place}.resources")),
                above_zero(_over(from_pools, body.shared, f"{place}.shared")),
                _seconds(body.duration, f"{place}.duration", last=index == len(bodies) - 1),
            )
        )
    return tuple(phases)


def parse_margin(profile: str | None, book: str | None, margin: object, field: str) -> int | None:
    """None for a member that is booked as asked."""
    if book != "learned":
        if margin is not None:
            raise Invalid(f'{join(field, "margin")}: applies only with "book": "learned"')
        return None
    if profile is None:
        raise Invalid(f'{join(field, "book")}: "learned" needs a `profile` to learn from')
    if margin is None:
        return learning.DEFAULT_MARGIN
    field = join(field, "margin")
    if isinstance(margin, str) and not margin.removesuffix("%").strip().replace(".", "", 1).isdigit():
        raise Invalid(f'{field}: {shown(margin)} is not a margin; write it like 0.2 or "20%"')
    if isinstance(margin, str) and margin.endswith("%"):
        margin = f"{margin[:-1].strip()}e-2"
    if (thousandths := parse_amount("margin", margin, field)) >= _LARGEST_MARGIN:
        raise Invalid(f'{field}: must be below 10, which is 1,000%; for a fifth more, write 0.2 or "20%"')
    return thousandths


def parse_profile(name: str, data: bytes) -> Named:
    body = decode(data, ProfileBody)
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    phases = parse_phases([PhaseBody()] if body.phases is None else body.phases, body.resources, body.shared, "")
    if not any(phase.resources or phase.shared for phase in phases):
        raise Invalid("resources: a profile needs at least one amount above 0")
    return Named(phases)


def parse_report(body: ReportBody) -> Run:
    if not body.samples:
        raise Invalid("samples: the list is empty")
    if len(body.samples) > SAMPLES:
        raise TooLarge(f"samples: {len(body.samples)} samples; the limit is {SAMPLES} in a report")
    samples = [
        Sample(parse_duration(sample.at, f"samples[{index}].at"), _measured(sample.used, f"samples[{index}].used"))
        for index, sample in enumerate(body.samples)
    ]
    if not any(sample.used for sample in samples):
        raise Invalid("samples: none of them names a resource")
    return learning.summarise(check_key(body.run, "run", _RUN_CHARS), _measured(body.asked, "asked"), samples)


def usage_fields(member: Member) -> dict[str, Any]:
    """A member's part of a request's document."""
    view: dict[str, Any] = {"profile": member.profile} if member.profile else {}
    if member.margin is not None:
        view |= {"book": "learned", "margin": from_thousandths(member.margin)}
    if member.phases:
        # A phase that left out what the member books now would inherit it, were the document sent again.
        zeros = Phase(dict.fromkeys(member.resources, 0), dict.fromkeys(member.shared, 0))
        view["phases"] = [_phase_view(phase, zeros) for phase in member.phases]
    return view


def profile_view(name: str, profile: Named) -> dict[str, Any]:
    phases = [_phase_view(phase, Phase({})) for phase in profile.phases]
    return {"name": name, **phases[0]} if len(phases) == 1 else {"name": name, "phases": phases}


def learned_view(profile: Learned) -> dict[str, Any]:
    uses = profile.uses
    asked = above_zero({resource: use.asked for resource, use in uses.items()})
    return {
        "name": profile.name,
        "tenant": profile.tenant,
        "runs": profile.runs,
        "ready": profile.runs >= learning.LEAST_RUNS,
        "asked": to_numbers(asked),
        "mean": to_numbers({resource: use.mean for resource, use in uses.items()}),
        "usual": to_numbers({resource: use.usual for resource, use in uses.items()}),
        "peak": to_numbers({resource: use.peak for resource, use in uses.items()}),
        "booked": to_numbers(asked | learning.booking(profile, asked)),
    }


def _over(base: Amounts, values: dict[str, Any], field: str) -> Amounts:
    return dict(sorted((base | parse_amounts(values, field)).items()))


def _seconds(duration: object, field: str, *, last: bool) -> float:
    if last and duration is not None:
        raise Invalid(f"{field}: the last phase lasts until the request ends; leave this out, or add what follows")
    if last:
        return 0.0
    if duration is None:
        raise Invalid(f"{field}: every phase but the last needs one")
    if not (seconds := round(parse_duration(duration, field), 3)):
        raise Invalid(f"{field}: must be at least 1ms")
    return seconds


def _measured(values: dict[str, Any], field: str) -> Amounts:
    if len(values) > limits.RESOURCES:
        raise TooLarge(f"{field}: {len(values)} resources; the limit is {limits.RESOURCES}")
    return {
        check_key(name, field, limits.RESOURCE_NAME_CHARS): parse_measured(name, value, f"{field}.{name}")
        for name, value in values.items()
    }


def _phase_view(phase: Phase, under: Phase) -> dict[str, Any]:
    view: dict[str, Any] = {"duration": Decimal(str(phase.seconds))} if phase.seconds else {}
    view["resources"] = to_numbers(under.resources | phase.resources)
    if shared := under.shared | phase.shared:
        view["shared"] = to_numbers(shared)
    return view
