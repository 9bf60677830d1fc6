"""Shards without servers. A request takes the router's way: turns by digest, kicks, a survey, the coordinator."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from coordinator.verdicts import counted_refusal, whole_cluster
from ring.hashring import Member as RingMember
from ring.hashring import Ring, RingRecord
from ringyard.replay.simulation.policies import Policy
from scheduler import fit
from scheduler.booking import book, unbook
from scheduler.digest import Digest, digest_of
from scheduler.errors import Refusal, TooLarge
from scheduler.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.needs import Surroundings
from scheduler.offers import make_offer
from scheduler.packing.mix import Shape, shape_of
from scheduler.placement.place import place_on_offers
from scheduler.requests import Grant, Member, RequestSpec
from scheduler.table import HostTable

_GOSSIP_SECONDS = 0.1


class Placement(NamedTuple):
    spec: RequestSpec
    grants: tuple[Grant, ...]


class Cluster:
    def __init__(self, hosts: Sequence[HostSpec], shards: int, policy: Policy) -> None:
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

    def place(self, member: Member, now: float) -> Placement | Refusal | TooLarge:
        spec = RequestSpec("simulated", (member,), strategy=self._policy.strategy)
        if now - self._heard_at >= _GOSSIP_SECONDS:
            self._gossip(now)
        hopeful = [table for table, (_, digest) in zip(self.tables, self._heard, strict=True) if digest.may_hold(spec)]
        order, shape = self._rotated(hopeful), (shape_of(member), member.count, member.cells)
        if refusal := self._refused.get(shape):
            return refusal
        tried: list[HostTable] = []
        try:
            grants = self._try_in_turn(spec, order, tried) or self._try_by_survey(spec, tried)
        except TooLarge:
            grants = None
        except Refusal as error:
            self._refused[shape] = error.with_traceback(None)
            return error
        try:
            placement = Placement(spec, grants or self._coordinate(spec))
        except (Refusal, TooLarge) as error:
            return error
        self.kicks += max(len(set(tried)) - 1, 0)
        return placement

    def release(self, placement: Placement) -> None:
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

    def _try_in_turn(
        self, spec: RequestSpec, order: list[HostTable], tried: list[HostTable]
    ) -> tuple[Grant, ...] | None:
        for table in order:
            tried.append(table)
            if grants := self._policy.plan(table, spec):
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
        offers = [make_offer(table, spec, Surroundings()) for table in self.tables]
        result = place_on_offers(spec, Surroundings(), offers)  # Exact for identical instances.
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
