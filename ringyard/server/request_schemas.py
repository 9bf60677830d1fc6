"""Requests as users write them, checked and brought into one spelling. Light to import."""

import math
from collections.abc import Callable
from decimal import Decimal
from typing import Annotated, Any, Literal

import msgspec

from ringyard.server.constraint_schemas import ConstraintBody, parse_constraints
from ringyard.server.decoding import Body, check_depth, decode, join, whole, without_spaces
from ringyard.server.fields import AmountMap, DurationOrNone, Key, Name, Where, bounded, like, whole_from
from ringyard.server.job_schemas import RunBody, UnitBody, check_jobs, parse_unit, with_run
from ringyard.server.profile_schemas import PhaseBody, parse_margin, parse_phases
from ringyard.server.schemas import parse_where
from scheduler import limits
from scheduler.amounts import GPU, WHOLE, Amounts, above_zero, as_demand, parse_amounts
from scheduler.durations import FOREVER, parse_duration
from scheduler.errors import Invalid, TooLarge
from scheduler.names import DEFAULT_TENANT, check_key, check_name
from scheduler.phases import PHASES_IN_MEMBER
from scheduler.requests import MAIN, Member, RequestSpec, Strategy
from scheduler.stepping import check_phases, with_phases

_ENCODER = msgspec.json.Encoder(decimal_format="number", order="sorted")
_LARGEST_PLAIN_INTEGER = 10**20


class Shape(Body):
    """The fields of a member, which a request of one member may give directly."""

    count: Annotated[int | float, whole_from(1, limits.INSTANCES)] | None = None
    """Default 1."""
    resources: AmountMap | None = None
    """For each instance, from its host. `{}` asks for a host alone."""
    where: Where | None = None
    shared: AmountMap | None = None
    """For each instance. Each resource comes whole from one pool that its host reaches."""
    prefer: Where | None = None
    """As `where`, but a wish."""
    image: Key | None = None
    """Hosts that list it are preferred."""
    cells: Annotated[int | float, whole_from(1, limits.CELLS)] | None = None
    """How many NUMA cells each instance spans."""
    phases: Annotated[list[PhaseBody], bounded(minItems=1, maxItems=PHASES_IN_MEMBER)] | None = None
    profile: Name | None = None
    book: Literal["asked", "learned"] | None = None
    margin: Annotated[Any, like("Margin", or_null=True)] = None
    run: RunBody | None = None


class MemberBody(Shape, kw_only=True):
    name: Name


class RequestBody(Shape, kw_only=True):
    """Placed whole or not at all. Give `members`, or the fields of one member, which is then named `main`."""

    id: Name | None = None
    """Made up when absent. With one, the call can be repeated safely."""
    tenant: Name | None = None
    members: Annotated[list[MemberBody], bounded(minItems=1, maxItems=limits.MEMBERS)] | None = None
    constraints: Annotated[list[ConstraintBody], bounded(maxItems=limits.CONSTRAINTS)] = []
    strategy: Strategy = "pack"
    annotations: dict[str, Any] = {}
    """Stored, returned, and shown to policies."""
    priority: Annotated[int | float, whole_from(-limits.PRIORITY, limits.PRIORITY)] | None = None
    """Higher goes first. Default 0."""
    preemptible: bool | None = None
    """A request of higher priority may evict it, whole."""
    reschedule: bool | None = None
    """Instances on a lost host are placed again."""
    wait: Annotated[Any, like("Wait", or_null=True)] = None
    duration: DurationOrNone = None
    """How long it is expected to run, for backfill."""
    max_runtime: DurationOrNone = None
    """It expires this long after placement."""
    ttl: DurationOrNone = None
    """A lease: it expires unless renewed this often."""
    unit: UnitBody | None = None


class BatchBody(Body):
    requests: Annotated[list[Annotated[msgspec.Raw, like("RequestBody")]], bounded(maxItems=limits.REQUESTS_IN_BATCH)]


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
        annotations=_annotations(body.annotations),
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
    if executes or spec.unit:
        check_jobs(spec)
    if spec.instances > limits.INSTANCES:
        raise TooLarge(f"count: {spec.instances} instances; the limit is {limits.INSTANCES} in a request")
    if body.phases or (body.members and any(member.phases for member in body.members)):
        check_phases(spec)
    return spec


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


def _annotations(annotations: dict[str, Any]) -> bytes:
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
