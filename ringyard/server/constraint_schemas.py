"""Constraints as users write them, checked and brought into one spelling. Light to import."""

from collections.abc import Sequence
from typing import Annotated, Literal

from ringyard.server.decoding import Body, whole
from ringyard.server.fields import Key, Name, bounded, whole_from
from scheduler import limits
from scheduler.errors import Invalid, TooLarge
from scheduler.names import check_key, check_name, shown
from scheduler.requests import Constraint
from scheduler.spelling import did_you_mean


class ConstraintBody(Body, kw_only=True):
    type: Literal["apart", "together", "spread"]
    by: Key
    """A label."""
    members: Annotated[list[Name], bounded(minItems=1)] | None = None
    """All by default."""
    max: Annotated[int | float, whole_from(1, limits.CONSTRAINT_BOUND)] | None = None
    """For `apart`: the most instances for each value. Default 1."""
    max_skew: Annotated[int | float, whole_from(0, limits.CONSTRAINT_BOUND)] | None = None
    """For `spread`. Default 1."""
    between: Annotated[list[Name], bounded(minItems=2, maxItems=2)] | None = None
    """For `apart`: no value has instances of both members."""
    soft: bool = False
    """A wish, which never causes a refusal."""
    group: Name | None = None
    """It counts the instances of all the tenant's requests that name this group."""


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
    for name, kind in (("max", "apart"), ("between", "apart"), ("max_skew", "spread")):
        if getattr(body, name) is not None and body.type != kind:
            raise Invalid(f"{field}.{name}: belongs to `{kind}`, not to `{body.type}`")
    return Constraint(
        type=body.type,
        by=check_key(body.by, f"{field}.by"),
        members=_bound(body.members, members, f"{field}.members"),
        limit=_limit(body, field),
        between=_between(body, members, f"{field}.between"),
        soft=body.soft,
        group="" if body.group is None else check_name(body.group, f"{field}.group"),
    )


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
