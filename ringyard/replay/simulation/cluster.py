"""A simulated cluster without servers, and the strategies that it can compare.

They are Ringyard's two, and two classic ones as baselines.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ring.hashring import Ring, RingMember, RingRecord
from scheduler.model import limits
from scheduler.model.booking import book, unbook
from scheduler.model.errors import Refusal, TooLarge
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.requests import Grant, Member, RequestSpec, Strategy
from scheduler.placement import fit, kernel
from scheduler.placement.constraints import PlacementContext
from scheduler.placement.devices import grant_on
from scheduler.placement.offers import make_offer
from scheduler.placement.pack_states import Shape, shape_of
from scheduler.placement.place import place_on_offers
from scheduler.placement.refusals import counted_refusal, whole_cluster
from scheduler.placement.strategies import fill_in_order
from scheduler.placement.table import HostTable
from scheduler.shard.digest import Digest, digest_of, sparing_gpu_hosts


@dataclass(frozen=True)
class Heuristic:
    plan: Callable[[HostTable, RequestSpec], tuple[Grant, ...] | None] = kernel.plan
    strategy: Strategy = "pack"
    learns: bool = False
    spares_gpu_hosts: bool = True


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
    "pack": Heuristic(learns=True),
    "spread": Heuristic(strategy="spread"),
    "best-fit": Heuristic(),  # What `pack` does before it has learned anything.
    "first-fit": Heuristic(_first_fit, spares_gpu_hosts=False),
}


_GOSSIP_SECONDS = 0.1


class OfflinePlacement(NamedTuple):
    spec: RequestSpec
    grants: tuple[Grant, ...]


class OfflineCluster:
    """Shards without servers. A request is routed as in a cluster: round-robin, kicks, a survey, the leader."""

    def __init__(self, hosts: Sequence[HostSpec], shards: int, policy: Heuristic) -> None:
        names = [f"r{number}" for number in range(1, shards + 1)]
        ring = Ring(0, RingRecord(tuple(RingMember(name, "", "") for name in names)))
        tables = {name: HostTable() for name in sorted(names)}
        self.tables = list(tables.values())
        self.hosts = {spec.name: Host(HostRecord(spec, key), Usage(), 0) for key, spec in enumerate(hosts)}
        self.hosts_in_use = self.kicks = self.escalations = 0
        self._table_of = {name: tables[ring.owner(name)] for name in self.hosts}
        for name, host in self.hosts.items():
            self._table_of[name].put(host)
        self._policy = policy
        self._turn = 0
        self._heard = [(-1, Digest())] * shards
        """Each shard's count of changes, and its digest at that count."""
        self._heard_at = -float("inf")
        self._refused: dict[tuple[Shape, int, int], Refusal] = {}
        """A survey would only say the same until something is released."""

    def place(self, member: Member, now: float) -> OfflinePlacement | Refusal | TooLarge:
        spec = RequestSpec("simulated", (member,), strategy=self._policy.strategy)
        if now - self._heard_at >= _GOSSIP_SECONDS:
            self._gossip(now)
        hopeful = [table for table, (_, digest) in zip(self.tables, self._heard, strict=True) if digest.may_hold(spec)]
        order, shape = self._rotated(hopeful), (shape_of(member), member.count, member.cells)
        if refusal := self._refused.get(shape):
            return refusal
        tried: list[HostTable] = []
        try:
            grants = self._try_without_gpus(spec, order, tried) or self._try_in_turn(spec, order, tried)
            grants = grants or self._try_by_survey(spec, tried)
        except TooLarge:
            grants = None
        except Refusal as error:
            self._refused[shape] = error.with_traceback(None)
            return error
        try:
            placement = OfflinePlacement(spec, grants or self._coordinate(spec))
        except (Refusal, TooLarge) as error:
            return error
        self.kicks += max(len(set(tried)) - 1, 0)
        return placement

    def release(self, placement: OfflinePlacement) -> None:
        self._apply(unbook(self.hosts, *placement))
        self._refused.clear()

    def _gossip(self, now: float) -> None:
        self._heard_at = now
        for index, table in enumerate(self.tables):
            if self._heard[index][0] != table.changes:
                self._heard[index] = table.changes, digest_of(table)

    def _rotated(self, tables: list[HostTable]) -> list[HostTable]:
        if not tables:
            return []
        first = self._turn % len(tables)
        self._turn += 1
        return tables[first:] + tables[:first]

    def _try_without_gpus(
        self, spec: RequestSpec, order: list[HostTable], tried: list[HostTable]
    ) -> tuple[Grant, ...] | None:
        digests = {table: digest for table, (_, digest) in zip(self.tables, self._heard, strict=True)}
        sparing = sparing_gpu_hosts(spec, order, digests) if self._policy.spares_gpu_hosts else []
        return self._try_in_turn(spec, sparing, tried, gpu_hosts=False)

    def _try_in_turn(
        self, spec: RequestSpec, order: list[HostTable], tried: list[HostTable], *, gpu_hosts: bool = True
    ) -> tuple[Grant, ...] | None:
        for table in order:
            tried.append(table)
            grants = self._policy.plan(table, spec)
            if grants and (gpu_hosts or not any(self.hosts[grant.host].spec.devices for grant in grants)):
                self._apply(book(self.hosts, spec, grants))
                if self._policy.learns:
                    table.packer.learn(spec)
                return grants
        return None

    def _try_by_survey(self, spec: RequestSpec, tried: list[HostTable]) -> tuple[Grant, ...] | None:
        surveys = [[fit.tally(table, spec.members[0])] for table in self.tables]
        if refusal := counted_refusal(spec, whole_cluster(surveys)):
            raise refusal
        able = [table for table, survey in zip(self.tables, surveys, strict=True) if not counted_refusal(spec, survey)]
        return self._try_in_turn(spec, self._rotated(able), tried)

    def _coordinate(self, spec: RequestSpec) -> tuple[Grant, ...]:
        offers = [make_offer(table, spec, PlacementContext()) for table in self.tables]
        result = place_on_offers(spec, PlacementContext(), offers)  # Exact for identical instances.
        if result.refusal:
            raise result.refusal
        grants = result.grants
        self._apply(book(self.hosts, spec, grants))
        self.escalations += 1
        return grants

    def _apply(self, usages: Mapping[str, Usage]) -> None:
        for name, usage in usages.items():
            before = self.hosts[name]
            self.hosts_in_use += bool(usage.instances) - bool(before.usage.instances)
            self.hosts[name] = host = Host(before.record, usage, 0)
            self._table_of[name].put(host)
