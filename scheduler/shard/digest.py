"""A shard's free room in a few numbers. It orders and skips attempts, and never decides a refusal."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np
from msgspec import Struct, structs

from scheduler.model.amounts import Amounts
from scheduler.model.requests import RequestSpec
from scheduler.placement.gpu_hosts import gpu_hosts, needs_gpus
from scheduler.placement.table import HostTable, Mask

S = TypeVar("S")


class Digest(Struct, frozen=True):
    hosts: int = 0
    ready: int = 0
    largest: Amounts = {}
    """The most that one instance can get."""
    total: dict[str, float] = {}
    without_gpus: "Digest | None" = None
    """Of the hosts that have no GPUs, in a shard where some have."""

    def may_hold(self, spec: RequestSpec) -> bool:
        """False only if the shard, as digested, cannot hold the whole request."""
        needed: Amounts = {}
        for member in spec.members:
            for resource, amount in member.resources.items():
                needed[resource] = needed.get(resource, 0) + amount * member.count
                if amount > self.largest.get(resource, 0) or needed[resource] > self.total[resource]:
                    return False
        return self.ready > 0


def sparing_gpu_hosts(spec: RequestSpec, shards: Sequence[S], digests: Mapping[S, Digest]) -> list[S]:
    """The shards with room for it on hosts without GPUs. Empty if it needs GPUs, or no host has any."""
    if not any(each.without_gpus for each in digests.values()) or needs_gpus(spec):
        return []
    return [each for each in shards if each in digests and (digests[each].without_gpus or digests[each]).may_hold(spec)]


def digest_of(table: HostTable) -> Digest:
    whole, scarce = _digest(table, table.ready), gpu_hosts(table)
    return whole if scarce is None else structs.replace(whole, without_gpus=_digest(table, table.ready & ~scarce))


def _digest(table: HostTable, hosts: Mask) -> Digest:
    largest, total, ready = {}, {}, int(np.count_nonzero(hosts))
    all_ready = ready == len(table.hosts)  # Then masking changes nothing, as empty rows have nothing free.
    for resource, column in table.columns.items():
        usable, free = (column.usable, column.free) if all_ready else (column.usable * hosts, column.free * hosts)
        largest[resource] = usable.item(usable.argmax())
        total[resource] = float(np.add.reduce(free, dtype=float))  # An int64 could overflow.
    return Digest(len(table.hosts), ready, largest, total)
