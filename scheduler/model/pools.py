"""Pools: resources, such as addresses, that requests on any shard draw on.

A pool is written in the same transaction as the request. Like a request's, its record leaves a tombstone when it ends.
"""

from collections.abc import Iterable, Mapping

from msgspec import Struct, msgpack

from scheduler.model.amounts import Amounts
from scheduler.model.errors import NoFit
from scheduler.model.requests import Grant, RequestSpec
from scheduler.model.selectors import Selector


class PoolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    resources: Amounts
    where: Selector = ()


class Pool(Struct, frozen=True, omit_defaults=True):
    spec: PoolSpec
    used: Amounts = {}

    def free(self, resource: str) -> int:
        return max(self.spec.resources.get(resource, 0) - self.used.get(resource, 0), 0)

    def largest_bytes(self) -> int:
        """The size of this record however much is used, until it is described anew."""
        fullest = dict.fromkeys([*self.spec.resources, *self.used], 2**62)
        return len(msgpack.encode(Pool(self.spec, fullest)))


def pool_debits(spec: RequestSpec, grants: tuple[Grant, ...]) -> dict[str, Amounts]:
    debits: dict[str, Amounts] = {}
    for grant in grants:
        shared = spec.members[grant.member].shared
        for names in grant.pools:
            for name, (resource, amount) in zip(names, shared.items(), strict=True):
                if name:  # A move's target has none where it keeps its source's pool.
                    amounts = debits.setdefault(name, {})
                    amounts[resource] = amounts.get(resource, 0) + amount
    return debits


def book_pools(
    pools: Mapping[str, Pool], spec: RequestSpec, grants: tuple[Grant, ...], sign: int, *, checked: bool = True
) -> dict[str, Pool]:
    """The pools that the grants touch, debited (1) or credited (-1). Raises `NoFit` for a debit that does not fit."""
    changed = {}
    for name, amounts in pool_debits(spec, grants).items():
        pool = pools.get(name)
        if pool is None or (checked and sign > 0 and any(amounts[each] > pool.free(each) for each in amounts)):
            raise NoFit(f"pool {name} has no room")
        changed[name] = Pool(pool.spec, _summed(pool.used, amounts, sign))
    return changed


def pools_of(grants: Iterable[Grant]) -> list[str]:
    return sorted({name for grant in grants for names in grant.pools for name in names if name})


def _summed(counts: Mapping[str, int], change: Mapping[str, int], sign: int) -> dict[str, int]:
    totals = {key: counts.get(key, 0) + sign * change.get(key, 0) for key in sorted({*counts, *change})}
    return {key: total for key, total in totals.items() if total}
