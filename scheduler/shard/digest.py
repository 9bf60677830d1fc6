"""A shard's free room in a few numbers. It orders and skips attempts, and never decides a refusal."""

import numpy as np
from msgspec import Struct

from scheduler.model.amounts import Amounts
from scheduler.model.requests import RequestSpec
from scheduler.placement.table import HostTable


class Digest(Struct, frozen=True):
    hosts: int = 0
    ready: int = 0
    largest: Amounts = {}
    """The most that one instance can get."""
    total: dict[str, float] = {}

    def may_hold(self, spec: RequestSpec) -> bool:
        """False only if the shard, as digested, cannot hold the whole request."""
        needed: Amounts = {}
        for member in spec.members:
            for resource, amount in member.resources.items():
                needed[resource] = needed.get(resource, 0) + amount * member.count
                if amount > self.largest.get(resource, 0) or needed[resource] > self.total[resource]:
                    return False
        return self.ready > 0


def digest_of(table: HostTable) -> Digest:
    largest, total, ready = {}, {}, int(np.count_nonzero(table.ready))
    all_ready = ready == len(table.hosts)  # Then masking changes nothing, as empty rows have nothing free.
    for resource, column in table.columns.items():
        usable, free = (
            (column.usable, column.free) if all_ready else (column.usable * table.ready, column.free * table.ready)
        )
        largest[resource] = usable.item(usable.argmax())
        total[resource] = float(np.add.reduce(free, dtype=float))  # An int64 could overflow.
    return Digest(len(table.hosts), ready, largest, total)
