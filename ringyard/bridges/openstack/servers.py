"""Keeps the claims of Nova's servers in line with their allocations. No I/O.

Nova does not say where a server went, or when it ended, so both are read from its allocation in Placement.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringyard import Request
from ringyard.bridges.hosts import Amounts, add, digest, excess, spelled
from ringyard.bridges.ledger import Ledger, section
from ringyard.bridges.openstack.planner import Demands, covered_by, is_own, server_of
from ringyard.bridges.openstack.providers import KIND, SEAT, SERVER, Allocation, Cloud, amounts_of

GRACE_SECONDS = 15.0
"""Nova writes the allocation right after weighing."""
MOVE_SECONDS = 600.0
"""The longest that a server which Nova is moving or building again is expected to be without an allocation."""


class Charge(NamedTuple):
    """What a server has on a host beyond its claims."""

    server: str
    tenant: str
    host: str
    amounts: Amounts
    after: tuple[str | None, ...]
    """The uids of its claims. They go into the id, so that two copies of the bridge adopt it once."""

    def document(self, platform: str) -> dict[str, Any]:
        return {
            "id": f"nova.{self.server}.{digest((self.host, sorted(self.amounts.items()), self.after))}",
            "tenant": self.tenant,
            "host": self.host,
            "resources": spelled(self.amounts),
            "annotations": {KIND: {"platform": platform, SERVER: self.server}},
        }


@dataclass
class ClaimChanges:
    charges: list[Charge] = field(default_factory=list)
    shrinks: list[tuple[Request, Amounts]] = field(default_factory=list)
    releases: list[Request] = field(default_factory=list)
    migrations: dict[str, str] = field(default_factory=dict)
    """By consumer: the server whose allocation it holds while Nova looks for a host."""


@dataclass
class _Server:
    tenant: str
    seen_at: float
    allocation: Allocation = field(default_factory=dict)
    """The last that it had."""
    migration: str | None = None


class Claims:
    """Decides, pass by pass, which claims to add, shrink and release."""

    def __init__(self) -> None:
        self._due_by: dict[str | None, float] = {}
        """By uid: when a claim that its server does not use may go."""
        self._servers: dict[str, _Server] = {}
        self._consumers: set[str] = set()

    def review(self, cloud: Cloud, ledger: Ledger, polled_at: float | None, now: float) -> ClaimChanges:
        """`polled_at` is None between polls. Only a poll can show that an allocation did not come."""
        claims: defaultdict[str, list[Request]] = defaultdict(list)
        for request in sorted(ledger.requests.values(), key=lambda each: each.uid or ""):
            if server := server_of(request, ledger):
                claims[server].append(request)
                self._servers.setdefault(server, _Server(request.tenant, now)).tenant = request.tenant
        self._due_by = {
            each.uid: self._due_by.get(each.uid, now + GRACE_SECONDS) for some in claims.values() for each in some
        }
        changes = ClaimChanges()
        hosts = {provider.uuid: name for name, tree in cloud.hosts.items() for provider in tree}
        arrivals = [each for each in cloud.allocations.keys() - self._consumers if each not in self._servers]
        for server, known in list(self._servers.items()):
            unused = claims[server]
            if allocation := cloud.allocations.get(server):
                known.allocation, known.seen_at, known.migration = allocation, now, None
                unused = self._match(server, _by_host(allocation, hosts), claims[server], ledger, changes)
            elif now - known.seen_at > MOVE_SECONDS:
                del self._servers[server]
            elif migration := _migration_of(known, arrivals, cloud):
                known.migration, changes.migrations[migration] = migration, server
                continue
            changes.releases += [each for each in unused if self._due_by[each.uid] <= (polled_at or -1.0)]
        self._consumers = set(cloud.allocations)
        return changes

    def _match(
        self, server: str, held: Demands, claims: list[Request], ledger: Ledger, changes: ClaimChanges
    ) -> list[Request]:
        """Add what makes the claims sum to `held`, and return the unused ones that may still get an allocation."""
        unused, shrinks, charges = list(claims), [], []
        for host, amounts in held.items():
            here = [(each, places[host]) for each in claims if host in (places := covered_by(each, ledger))]
            left, larger = amounts, []
            for claim, cover in sorted(here, key=lambda pair: pair[1] != amounts):
                if left and (SEAT in section(claim, KIND) or not excess(cover, left)):
                    left, self._due_by[claim.uid] = excess(left, cover), 0.0
                    unused.remove(claim)
                else:
                    larger.append((claim, cover))
            if left and (claim_to_shrink := next((each for each, cover in larger if not excess(left, cover)), None)):
                shrinks.append((claim_to_shrink, dict.fromkeys(claim_to_shrink.instances[0].resources, 0) | left))
                unused.remove(claim_to_shrink)
            elif left:
                uids = tuple(each.uid for each in claims)
                charges.append(Charge(server, self._servers[server].tenant, host, left, uids))
        changes.charges += charges
        changes.shrinks += shrinks
        if not charges:
            return unused
        # It has landed, so these await nothing. They stay until the charge is stored, lest it go uncounted.
        self._due_by |= dict.fromkeys((each.uid for each in unused), 0.0)
        return []


def _by_host(allocation: Allocation, hosts: Mapping[str, str]) -> Demands:
    held: Demands = {}
    for provider, amounts in allocation.items():
        if provider in hosts:
            add(held.setdefault(hosts[provider], {}), amounts_of(amounts))
    return held


def _migration_of(server: _Server, arrivals: Iterable[str], cloud: Cloud) -> str | None:
    """Before a resize or a migration, Nova hands the allocation to a new consumer. After a refusal it hands it back."""
    for consumer in [server.migration] if server.migration else arrivals:
        if cloud.allocations.get(consumer) == server.allocation and not is_own(consumer, cloud.platform):
            return consumer
    return None
