"""Hosts whose workers run only some tenants' jobs, since they cannot keep tenants apart or were told so."""

from dataclasses import replace

import numpy as np

from scheduler.fit import Needs
from scheduler.jobs import TENANTS_LABEL
from scheduler.labels import Mask
from scheduler.requests import Member
from scheduler.table import HostTable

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


def with_serving(needs: Needs, table: HostTable, tenant: str, member: Member) -> Needs:
    """`needs`, and for a member that executes also a worker that serves its tenant."""
    if not member.run or (mask := serving(table, tenant)) is None:
        return needs
    return replace(needs, first=((TENANT, mask), *needs.first), ever=(*needs.ever, mask))
