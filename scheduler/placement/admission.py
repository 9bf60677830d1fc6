"""Admission: the hosts that a request may use, by whose it is and how long it runs.

A worker may run only some tenants' jobs, and a window of the calendar keeps its hosts for some tenants.
"""

from dataclasses import replace

import numpy as np

from scheduler.model.jobs import TENANTS_LABEL
from scheduler.model.requests import Member, RequestSpec
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.table import HostTable, Mask

TENANT = "tenant"
"""The name of the workers' rule among a refusal's reasons."""


def admitted(table: HostTable, spec: RequestSpec, allowed: Mask | None) -> Mask | None:
    """Those of the `allowed` hosts that admit all the request's members. None stands for every host."""
    if spec.executes and (served := _serving(table, spec.tenant)) is not None:
        allowed = served if allowed is None else allowed & served
    if table.calendar:
        for _, outside in _outside_windows(table, spec):
            allowed = outside if allowed is None else allowed & outside
    return allowed


def with_admission(
    feasibility: FeasibilityMask, table: HostTable, spec: RequestSpec, member: Member
) -> FeasibilityMask:
    """`feasibility`, with the causes for which a host does not admit this member."""
    if closed := _outside_windows(table, spec):
        feasibility = replace(feasibility, first=(*closed, *feasibility.first))
    if not member.run or (mask := _serving(table, spec.tenant)) is None:
        return feasibility
    return replace(feasibility, first=((TENANT, mask), *feasibility.first), ever=(*feasibility.ever, mask))


def _serving(table: HostTable, tenant: str) -> Mask | None:
    """The hosts that would run this tenant's jobs; None if no host has the label."""
    column = table.labels.columns.get(TENANTS_LABEL)
    if column is None:
        return None
    by_code = np.array([value is None or tenant in value.split(",") for value in column.values])
    mask: Mask = by_code[column.codes]
    return mask


def _outside_windows(table: HostTable, spec: RequestSpec) -> list[tuple[str, Mask]]:
    """Each window that is closed to the request, as a cause with the hosts that pass it."""
    closed = table.calendar.closed_to(spec) if table.calendar else ()
    return [(each.cause, ~table.labels.matching(each.window.selector)) for each in closed]
