"""The strategies that a simulation can compare: Ringyard's two, and two classics as yardsticks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from scheduler import fit, kernel, limits
from scheduler.requests import Grant, RequestSpec, Strategy
from scheduler.seating import grant_on
from scheduler.strategies import fill_in_order
from scheduler.table import HostTable


@dataclass(frozen=True)
class Policy:
    plan: Callable[[HostTable, RequestSpec], tuple[Grant, ...] | None] = kernel.plan
    strategy: Strategy = "pack"
    learns: bool = False


def _first_fit(table: HostTable, spec: RequestSpec) -> tuple[Grant, ...] | None:
    (member,) = spec.members
    mask = fit.fitting(table, member)
    if member.count == 1:
        row = int(mask.argmax())
        return (grant_on(table.hosts[table.names[row]], spec, 0, 1),) if mask[row] else None
    counts = fill_in_order(fit.slots(table, member, mask), member.count)
    rows = np.flatnonzero(counts).tolist()
    if counts.sum() < member.count or len(rows) > limits.HOSTS_IN_PLACEMENT:
        return None
    return tuple(grant_on(table.hosts[table.names[row]], spec, 0, int(counts[row])) for row in rows)


POLICIES = {
    "pack": Policy(learns=True),
    "spread": Policy(strategy="spread"),
    "best-fit": Policy(),  # What `pack` does before it has learned anything.
    "first-fit": Policy(_first_fit),
}
