"""The parser of requests: it checks a body, and brings it into one spelling. Light to import."""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

import msgspec

from coordinator.profiles import learning
from ringyard.api.decoding import check_depth, decode, join, whole, without_spaces
from ringyard.api.profiles import PhaseBody
from ringyard.api.requests import ConstraintBody, RequestBody, Shape, UpdateBody
from ringyard.server.host_parser import parse_where
from ringyard.server.job_parser import check_jobs, in_array, parse_unit, with_dependencies, with_run
from scheduler.model import limits
from scheduler.model.amounts import (
    FOREVER,
    GPU,
    WHOLE,
    Amounts,
    above_zero,
    as_demand,
    parse_amount,
    parse_amounts,
    parse_duration,
)
from scheduler.model.edits import Terms
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import DEFAULT_TENANT, check_key, check_name, did_you_mean, shown
from scheduler.model.phases import check_phases, with_phases
from scheduler.model.requests import MAIN, PHASES_IN_MEMBER, Constraint, Member, Phase, RequestSpec
from scheduler.model.topology import check_segments

_ENCODER = msgspec.json.Encoder(decimal_format="number", order="sorted")
_LARGEST_PLAIN_INTEGER = 10**20
_LARGEST_MARGIN = 10 * WHOLE


def parse_request(data: bytes | msgspec.Raw, make_id: Callable[[], str], tenant: str = DEFAULT_TENANT) -> RequestSpec:
    """`tenant` is the one to use when the body names none."""
    if len(data) > limits.REQUEST_BYTES and len(data := without_spaces(data)) > limits.REQUEST_BYTES:
        raise TooLarge(f"the request has {len(data)} bytes; the limit is {limits.REQUEST_BYTES}")
    body = decode(data, RequestBody)
    members = _members(body)
    if executes := body.run is not None or (body.members is not None and any(each.run for each in body.members)):
        members = _with_runs(members, body)
    spec = RequestSpec(
        id=make_id() if body.id is None else check_name(body.id, "id"),
        members=members,
        tenant=tenant if body.tenant is None else check_name(body.tenant, "tenant"),
        strategy=body.strategy,
        annotations=parse_annotations(body.annotations),
        constraints=parse_constraints(body.constraints, [member.name for member in members])
        if body.constraints
        else (),
        priority=_priority(body.priority) if body.priority else 0,
        preemptible=bool(body.preemptible),
        reschedule=bool(body.reschedule),
        wait=0.0 if body.wait is None else math.inf if body.wait == FOREVER else parse_duration(body.wait, "wait"),
        duration=0.0 if body.duration is None else _span_of_time(body.duration, "duration"),
        max_runtime=0.0 if body.max_runtime is None else _span_of_time(body.max_runtime, "max_runtime"),
        ttl=0.0 if body.ttl is None else _span_of_time(body.ttl, "ttl"),
        executes=executes,
        unit=None if body.unit is None else parse_unit(body.unit),
    )
    if spec.constraints:
        check_segments(spec)
    if body.after:
        spec = with_dependencies(spec, body.after, has_wait=body.wait is not None)
    if body.array is not None:
        spec = in_array(spec, body.array)
    if executes or spec.unit:
        check_jobs(spec)
    if spec.instances > limits.INSTANCES:
        raise TooLarge(f"count: {spec.instances} instances; the limit is {limits.INSTANCES} in a request")
    if body.phases or (body.members and any(member.phases for member in body.members)):
        check_phases(spec)
    return spec


def parse_terms(body: UpdateBody) -> Terms:
    def seconds(field: str, parse: Callable[[object, str], float]) -> float | None:
        value = getattr(body, field)
        return None if value is msgspec.UNSET else 0.0 if value is None else parse(value, field)

    terms = Terms(
        priority=None if body.priority is msgspec.UNSET else _priority(body.priority),
        wait=math.inf if body.wait == FOREVER else seconds("wait", parse_duration),
        duration=seconds("duration", _span_of_time),
        max_runtime=seconds("max_runtime", _span_of_time),
    )
    if terms == Terms():
        raise Invalid("give at least one of priority, wait, duration and max_runtime")
    return terms


def parse_count(count: float) -> int:
    if not 1 <= count <= limits.INSTANCES:
        raise Invalid(f"count: must be from 1 to {limits.INSTANCES}; to drop every instance, release the request")
    return whole(count, "count")


def _with_runs(members: tuple[Member, ...], body: RequestBody) -> tuple[Member, ...]:
    runs = {f"members[{at}].run": each.run for at, each in enumerate(body.members or ())} or {"run": body.run}
    return tuple(
        with_run(member, run, field, in_unit=body.unit is not None) if run else member
        for member, (field, run) in zip(members, runs.items(), strict=True)
    )


def _priority(number: float) -> int:
    if not -limits.PRIORITY <= number <= limits.PRIORITY:
        raise Invalid(f"priority: must be from {-limits.PRIORITY} to {limits.PRIORITY}")
    return whole(number, "priority")


def _span_of_time(value: object, field: str) -> float:
    if not (seconds := parse_duration(value, field)):
        raise Invalid(f"{field}: must be above 0; leave it out for no limit")
    return seconds


def _members(body: RequestBody) -> tuple[Member, ...]:
    if body.members is None:
        return (_member(body, MAIN, ""),)
    for name in Shape.__struct_fields__:
        if getattr(body, name) is not None:
            raise Invalid(f"{name}: with `members`, this field goes into each member")
    if not body.members:
        raise Invalid("members: the list is empty")
    if len(body.members) > limits.MEMBERS:
        raise TooLarge(f"members: {len(body.members)} members; the limit is {limits.MEMBERS}")
    members: dict[str, Member] = {}
    for index, member in enumerate(body.members):
        field = f"members[{index}]"
        if check_name(member.name, f"{field}.name") in members:
            raise Invalid(f"{field}.name: there is already a member named {member.name}")
        members[member.name] = _member(member, member.name, field)
    return tuple(members.values())


def _member(shape: Shape, name: str, field: str) -> Member:
    if shape.resources is None and not shape.shared and shape.phases is None and shape.profile is None:
        raise Invalid(f"{join(field, 'resources')}: this field is required; write {{}} to ask for a host alone")
    if shape.count is not None and shape.count < 1:
        raise Invalid(f"{join(field, 'count')}: must be at least 1")
    resources = parse_demand(shape.resources or {}, join(field, "resources"))
    member = Member(
        resources=resources,
        name=name,
        count=1 if shape.count is None else whole(shape.count, join(field, "count")),
        where=parse_where(shape.where, join(field, "where")) if shape.where else (),
        shared=above_zero(parse_amounts(shape.shared, join(field, "shared"))) if shape.shared else {},
        prefer=parse_where(shape.prefer, join(field, "prefer")) if shape.prefer else (),
        image="" if shape.image is None else check_key(shape.image, join(field, "image"), limits.IMAGE_CHARS),
        cells=0 if shape.cells is None else _span(shape.cells, resources, join(field, "cells")),
        exclusive=bool(shape.exclusive),
        profile="" if shape.profile is None else check_name(shape.profile, join(field, "profile")),
        margin=parse_margin(shape.profile, shape.book, shape.margin, field),
    )
    if shape.phases is None:
        return member
    return with_phases(member, parse_phases(shape.phases, shape.resources or {}, shape.shared or {}, field))


def _span(number: float, resources: Amounts, field: str) -> int:
    cells = whole(number, field)
    if not 1 <= cells <= limits.CELLS:
        raise Invalid(f"{field}: must be from 1 to {limits.CELLS}")
    if cells > 1 and resources.get(GPU, 0) % (cells * WHOLE):
        raise Invalid(f"{field}: the {GPU} asked for cannot be divided evenly, as whole devices, among {cells} cells")
    return cells


def parse_demand(values: dict[str, Any], field: str) -> Amounts:
    return as_demand(parse_amounts(values, field))


def parse_annotations(annotations: dict[str, Any]) -> bytes:
    if not annotations:
        return b""
    check_depth(annotations, "annotations", 1)
    text = _ENCODER.encode(_one_spelling(annotations))
    if len(text) > limits.ANNOTATION_BYTES:
        raise TooLarge(f"annotations: {len(text)} bytes; the limit is {limits.ANNOTATION_BYTES}")
    return text


def _one_spelling(value: Any) -> Any:
    """So that 1.50 and 1.5, or 2.0 and 2, are the same content."""
    if isinstance(value, dict):
        return {key: _one_spelling(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [_one_spelling(inner) for inner in value]
    if not isinstance(value, Decimal) or not -_LARGEST_PLAIN_INTEGER < value < _LARGEST_PLAIN_INTEGER:
        return value
    if value == value.to_integral_value():
        return int(value)
    mantissa, e, exponent = str(value).partition("E")
    return Decimal((mantissa.rstrip("0") if "." in mantissa else mantissa) + e + exponent)


def parse_constraints(bodies: Sequence[ConstraintBody], members: Sequence[str]) -> tuple[Constraint, ...]:
    if len(bodies) > limits.CONSTRAINTS:
        raise TooLarge(f"constraints: {len(bodies)} constraints; the limit is {limits.CONSTRAINTS}")
    constraints = tuple(_constraint(body, members, f"constraints[{index}]") for index, body in enumerate(bodies))
    groups: set[str] = set()
    for index, constraint in enumerate(constraints):
        if constraint.group in groups:
            raise Invalid(f"constraints[{index}].group: {constraint.group} is named twice, but a group has one rule")
        if constraint.group:
            groups.add(constraint.group)
    if len(groups) > limits.GROUPS:
        raise TooLarge(f"constraints: {len(groups)} groups; the limit is {limits.GROUPS} in a request")
    return constraints


def _constraint(body: ConstraintBody, members: Sequence[str], field: str) -> Constraint:
    for name, kind in (("max", "apart"), ("between", "apart"), ("max_skew", "spread"), ("size", "together")):
        if getattr(body, name) is not None and body.type != kind:
            raise Invalid(f"{field}.{name}: belongs to `{kind}`, not to `{body.type}`")
    by, *inner = _levels(body, f"{field}.by")
    return Constraint(
        type=body.type,
        by=by,
        inner=tuple(inner),
        size=_size(body, f"{field}.size"),
        members=_bound(body.members, members, f"{field}.members"),
        limit=_limit(body, field),
        between=_between(body, members, f"{field}.between"),
        soft=body.soft,
        group="" if body.group is None else check_name(body.group, f"{field}.group"),
    )


def _levels(body: ConstraintBody, field: str) -> list[str]:
    if isinstance(body.by, str):
        return [check_key(body.by, field)]
    if body.type != "together" or not body.soft or body.size is not None:
        raise Invalid(f"{field}: only a soft `together` without `size` takes a list of levels; give this one a label")
    if not 1 <= len(body.by) <= limits.LEVELS:
        raise Invalid(f"{field}: name from 1 to {limits.LEVELS} levels")
    for index, level in enumerate(body.by):
        if check_key(level, f"{field}[{index}]") in body.by[:index]:
            raise Invalid(f"{field}[{index}]: {level} is named twice")
    return body.by


def _size(body: ConstraintBody, field: str) -> int:
    if body.size is None:
        return 0
    if not 1 <= body.size <= limits.INSTANCES:
        raise Invalid(f"{field}: must be from 1 to {limits.INSTANCES}")
    if body.group is not None:
        raise Invalid(f"{field}: cannot be combined with `group`, as a segment lies within one request")
    return whole(body.size, field)


def _limit(body: ConstraintBody, field: str) -> int:
    name, value, least = ("max", body.max, 1) if body.type == "apart" else ("max_skew", body.max_skew, 0)
    if value is not None and not least <= value <= limits.CONSTRAINT_BOUND:
        raise Invalid(f"{field}.{name}: must be from {least} to {limits.CONSTRAINT_BOUND}")
    return 1 if value is None else whole(value, f"{field}.{name}")


def _bound(names: list[str] | None, members: Sequence[str], field: str) -> tuple[str, ...]:
    if names is None:
        return ()
    if not names:
        raise Invalid(f"{field}: the list is empty; leave it out to mean all members")
    _require_known(names, members, field)
    return () if set(names) == set(members) else tuple(sorted(set(names)))


def _between(body: ConstraintBody, members: Sequence[str], field: str) -> tuple[str, ...]:
    names = body.between
    if names is None:
        return ()
    if body.members is not None or body.max is not None:
        raise Invalid(f"{field}: cannot be combined with `members` or `max`")
    if len(names) != 2 or names[0] == names[1]:
        raise Invalid(f"{field}: name two different members")
    if body.group is None or set(members).isdisjoint(names):  # In a group, one side may be in other requests.
        _require_known(names, members, field)
    return tuple(sorted(check_name(name, field) for name in names))


def _require_known(names: Sequence[str], members: Sequence[str], field: str) -> None:
    known = set(members)
    for name in names:
        if name not in known:
            raise Invalid(f"{field}: there is no member {shown(name)}{did_you_mean(name, members)}")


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
