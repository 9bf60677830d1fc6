"""Hosts whose workers run only some tenants' jobs, since they cannot keep tenants apart or were told so."""

from dataclasses import replace

import numpy as np

from scheduler.model.jobs import TENANTS_LABEL
from scheduler.model.requests import Member
from scheduler.placement.fit import FeasibilityMask
from scheduler.placement.table import HostTable, Mask

TENANT = "tenant"
"""This rule's name among a refusal's reasons."""


def serving(table: HostTable, tenant: str) -> Mask | None:
    """The hosts that would run this tenant's jobs; None if no host has the label."""
    column = table.labels.columns.get(TENANTS_LABEL)
    if column is None:
        return None
    by_code = np.array([value is None or tenant in value.split(",") for value in column.values])
    mask: Mask = by_code[column.codes]
    return mask


def with_serving(feasibility: FeasibilityMask, table: HostTable, tenant: str, member: Member) -> FeasibilityMask:
    """`feasibility`, and for a member that executes also a worker that serves its tenant."""
    if not member.run or (mask := serving(table, tenant)) is None:
        return feasibility
    return replace(feasibility, first=((TENANT, mask), *feasibility.first), ever=(*feasibility.ever, mask))
