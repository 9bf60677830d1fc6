"""The whole cluster in one table, for asking "what if". It does no I/O, and books nothing for real."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from coordinator.checker import violations
from coordinator.market import Market
from coordinator.shared_ledger import Shared
from coordinator.solver.problem import Impossible, Solved, Verdict
from coordinator.solver.stages import make_do, quick
from coordinator.verdicts import counted_refusal
from scheduler import fit, kernel
from scheduler.booking import added
from scheduler.errors import GroupConflict, NoFit, NoRoom, Refusal
from scheduler.fit import NO_NEEDS, Needs
from scheduler.hosts import Host, Usage
from scheduler.needs import Standing, Surroundings
from scheduler.offers import make_offer
from scheduler.requests import Grant, RequestRecord, RequestSpec, request_key
from scheduler.screening import Screening, Sieve
from scheduler.serving import with_serving
from scheduler.shared import Group, Pool, book_groups, book_pools, groups_of, standing_group
from scheduler.table import HostTable

UNSCREENED = Screening()


@dataclass(frozen=True)
class Finding:
    """Grants or a refusal. With the refusal `undecided`, a search of the market's problem may settle it."""

    grants: tuple[Grant, ...] = ()
    refusal: Refusal | None = None
    market: Market | None = None
    groups: Mapping[str, Group] = field(default_factory=dict)

    def after(self, verdict: Verdict | None, seconds: float = 0.0) -> "Finding":
        assert self.market
        if isinstance(verdict, Solved):
            return Finding(self.market.grants(verdict), None, self.market, self.groups)
        refusal = self.market.no_room(verdict) if isinstance(verdict, Impossible) else self.market.undecided(seconds)
        return Finding((), refusal, self.market, self.groups)

    def check(self, spec: RequestSpec, hosts: Mapping[str, Host], shared: Shared) -> None:
        """Raises `NoFit` unless the request's rules hold on the hosts and groups as they really are."""
        if shared.groups_of(spec) != self.groups:
            raise NoFit("a group has changed")
        if market := self.market:
            around, counted = market.around, market.counted
        elif spec.constraints:  # From the matcher, which takes no group and no `spread`.
            around, counted = Surroundings(), [[] for _ in spec.constraints]
        else:
            return
        for violation in violations(spec, self.grants, hosts, shared.pools, around, counted):
            raise NoFit(violation)


class Scene:
    def __init__(self) -> None:
        self.table = HostTable()
        self.pools: dict[str, Pool] = {}
        self.groups: dict[str, Group] = {}
        """By tenant and name."""
        self._undo: list[Callable[[], object]] = []

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is changed inside is taken back afterwards."""
        mark = self.mark()
        try:
            yield
        finally:
            self.undo(mark)

    def mark(self) -> int:
        return len(self._undo)

    def undo(self, mark: int) -> None:
        while len(self._undo) > mark:
            self._undo.pop()()

    def debit(self, record: RequestRecord) -> None:
        self.book(record.spec, record.debits, 1)

    def credit(self, record: RequestRecord) -> None:
        self.book(record.spec, record.debits, -1)

    def book(self, spec: RequestSpec, grants: tuple[Grant, ...], sign: int) -> None:
        """Nothing is checked, so a host can be taken past its capacity."""
        for grant in grants:
            if host := self.table.hosts.get(grant.host):
                self.set_usage(grant.host, added(host.usage, spec.members[grant.member], grant, sign, False))
        if not (grants and spec.shares_records):
            return
        try:
            pools = book_pools(self.pools, spec, grants, sign, checked=False)
            groups = book_groups(groups_of(self.groups, spec), spec, grants, sign)
        except (NoFit, GroupConflict):
            return  # These were read a moment after the request, which has been released since.
        for pool in pools.values():
            self.set_pool(pool)
        for name, group in groups.items():
            key = request_key(spec.tenant, name)
            self._undo.append(partial(self._set_group, key, self.groups.get(key)))
            self._set_group(key, group)

    def set_usage(self, name: str, usage: Usage) -> None:
        self.set_host(structs.replace(self.table.hosts[name], usage=usage))

    def set_host(self, host: Host) -> None:
        self._undo.append(partial(self.table.put, self.table.hosts[host.name]))
        self.table.put(host)

    def set_pool(self, pool: Pool) -> None:
        self._undo.append(partial(self.pools.__setitem__, pool.spec.name, self.pools[pool.spec.name]))
        self.pools[pool.spec.name] = pool

    def drop_group(self, key: str) -> None:
        self._undo.append(partial(self._set_group, key, self.groups.pop(key, None)))

    def find(self, spec: RequestSpec, screening: Screening = UNSCREENED, bars: Needs = NO_NEEDS) -> Finding:
        """Takes a few milliseconds at most."""
        if spec.plain and (len(spec.members) == 1 or not screening.ranks):
            sieve = None if screening.empty else Sieve(self.table, screening)
            if grants := kernel.plan(self.table, spec, bars.passing, sieve):
                return Finding(grants)
            own = (with_serving(bars, self.table, spec.tenant, member) for member in spec.members)
            needs = (sieve.needs(index, each) if sieve else each for index, each in enumerate(own))
            if refusal := counted_refusal(spec, list(map(partial(fit.tally, self.table), spec.members, needs))):
                return Finding(refusal=refusal)
        groups = groups_of(self.groups, spec)
        try:
            around = self.surroundings(spec, screening)
        except GroupConflict as conflict:
            return Finding(refusal=NoRoom(conflict.detail, reasons={}))
        market = Market(spec, around, [make_offer(self.table, spec, around, None, bars)])
        if refusal := counted_refusal(spec, market.tallies):
            return Finding(refusal=refusal)
        verdict = quick(market.problem) or (make_do(market.problem) if spec.has_wishes else None)
        return Finding(market=market, groups=groups).after(verdict)

    def surroundings(self, spec: RequestSpec, screening: Screening = UNSCREENED) -> Surroundings:
        """Raises `GroupConflict` if a group stands with another rule."""
        wanted, groups = (
            {resource for member in spec.members for resource in member.shared},
            groups_of(self.groups, spec),
        )
        pools = (
            [pool for _, pool in sorted(self.pools.items()) if wanted & pool.spec.resources.keys()] if wanted else []
        )
        standing = [self._standing(standing_group(groups, rule)) for rule in spec.constraints] if groups else []
        return Surroundings(standing, pools, screening=screening)

    def _standing(self, group: Group) -> Standing:
        hosts = [self.table.hosts[name] for name in (*group.hosts, *group.other_hosts) if name in self.table.hosts]
        return Standing.of(group, {h.name: value for h in hosts if (value := h.spec.label(group.rule.by)) is not None})

    def _set_group(self, key: str, group: Group | None) -> None:
        if group:
            self.groups[key] = group
        else:
            self.groups.pop(key, None)
