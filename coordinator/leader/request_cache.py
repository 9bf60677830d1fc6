"""The request cache: every live request, with what each host and tenant holds. The leader feeds it; it does no I/O."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ring import codec
from ring.store import Node
from scheduler.model.amounts import Amounts
from scheduler.model.booking import added
from scheduler.model.errors import Unreadable
from scheduler.model.groups import groups_in
from scheduler.model.hosts import HostSpec, Usage
from scheduler.model.pools import pools_of
from scheduler.model.records import TOMBSTONE, Claim, live_request
from scheduler.model.requests import RequestRecord
from scheduler.model.tenants import NO_TENANTS, TenantTree
from scheduler.placement.charges import held

Observer = Callable[[str, RequestRecord | None, RequestRecord | None], None]
"""Hears a request's key, and its record before and after. The two may be different holders of the id."""

IDLE = Usage()


class CachedRequest(NamedTuple):
    record: RequestRecord
    claim: Claim


def _reraise(_key: str, error: Exception) -> None:
    raise error


class RequestCache:
    """All live requests, indexed by host and by tenant."""

    def __init__(self, on_error: Callable[[str, Exception], None] = _reraise) -> None:
        self._on_error = on_error
        self.observers: list[Observer] = []
        self.sweep = 0
        """As it was before the request cache was last brought up to date."""
        self.usage: dict[str, Usage] = {}
        """By host."""
        self.used: dict[str, Amounts] = {}
        """By tenant and counter: what counts against quotas and guarantees."""
        self.recounted: dict[str, None] = {}
        """The tenants whose use has changed since somebody last cleared this."""
        self.host_specs: dict[str, HostSpec | None] = {}
        """Of the hosts that have had work whose charge depends on its host."""
        self.unread_hosts: set[str] = set()
        """Those that the leader state has yet to read, or to read again."""
        self._tree = NO_TENANTS
        self.nodes: dict[str, Node] = {}
        """Kept encoded, which takes a fifth of the memory."""
        self.grouped: dict[str, RequestRecord] = {}
        """The placed requests that are in a group."""
        self.pooled: set[str] = set()
        """The placed requests that draw on a pool."""
        self.unreadable: set[str] = set()
        """The requests that are left out, as they cannot be decoded."""
        self._by_host: dict[str, dict[str, None]] = {}

    def get(self, key: str) -> CachedRequest | None:
        node = self.nodes.get(key)
        return CachedRequest(codec.decode(node.data, RequestRecord), self.claim(key)) if node else None

    def claim(self, key: str) -> Claim:
        return Claim(self.sweep, self.nodes[key].version)

    def keys_on(self, host: str) -> list[str]:
        return list(self._by_host.get(host, ()))

    def on_host(self, host: str) -> list[CachedRequest]:
        """The requests with an instance there, or one on its way there."""
        return [cached for key in self.keys_on(host) if (cached := self.get(key))]

    def put(self, key: str, node: Node | None) -> None:
        """Raises `Unreadable`, and leaves the request out, if it cannot be decoded."""
        before, after = self.nodes.get(key), None if node is None or node.data == TOMBSTONE else node
        if before == after:
            self.unreadable.discard(key)
            return
        old = codec.decode(before.data, RequestRecord) if before else None
        try:
            new = _countable(live_request(after), key)
        except Unreadable:
            self.put(key, None)
            self.unreadable.add(key)
            raise
        self.unreadable.discard(key)
        if after:
            self.nodes[key] = after
        else:
            del self.nodes[key]
        for record, sign in ((old, -1), (new, 1)):
            if record and record.grants:
                self._count(key, record, sign)
        for observer in self.observers:
            try:
                observer(key, old, new)
            except Exception as error:  # The other observers must still hear of it.
                self._on_error(key, error)

    def set_host_specs(self, specs: Mapping[str, HostSpec | None]) -> None:
        """Take in these hosts' descriptions, and count the work on them anew."""
        changed = [host for host, spec in specs.items() if spec != self.host_specs.get(host)]
        records = self._records(dict.fromkeys(key for host in changed for key in self.keys_on(host)))
        for record in records:
            self._charge(record, -1)
        self.host_specs |= specs
        self.unread_hosts -= specs.keys()
        for record in records:
            self._charge(record, 1)

    def count_under(self, tree: TenantTree) -> None:
        """Count all work anew, if the tree has other counters than the last."""
        same, self._tree = tree.counts_like(self._tree), tree
        if not same:
            self.used.clear()
            for record in self._records(dict.fromkeys(key for keys in self._by_host.values() for key in keys)):
                self._charge(record, 1)

    def _records(self, keys: Iterable[str]) -> list[RequestRecord]:
        return [cached.record for key in keys if (cached := self.get(key))]

    def _count(self, key: str, record: RequestRecord, sign: int) -> None:
        spec = record.spec
        for grant in record.debits:
            self.usage[grant.host] = added(
                self.usage.get(grant.host, IDLE), spec.members[grant.member], grant, sign, False
            )
            keys = self._by_host.setdefault(grant.host, {})
            if sign > 0:
                keys[key] = None
            else:
                keys.pop(key, None)
            if not self.usage[grant.host].instances:
                del self.usage[grant.host], self._by_host[grant.host]
        if spec.constraints and groups_in(spec):
            if sign > 0:
                self.grouped[key] = record
            else:
                del self.grouped[key]
        if spec.shares_records and pools_of(record.debits):
            (self.pooled.add if sign > 0 else self.pooled.discard)(key)
        self._charge(record, sign)

    def _charge(self, record: RequestRecord, sign: int) -> None:
        used = self.used.setdefault(record.spec.tenant, {})
        self.recounted[record.spec.tenant] = None
        for counter, amount in held(self._tree, record, self._host_spec).items():
            used[counter] = used.get(counter, 0) + sign * amount
            if not used[counter]:
                del used[counter]
        if not used:
            del self.used[record.spec.tenant]

    def _host_spec(self, name: str) -> HostSpec | None:
        if name not in self.host_specs:
            self.unread_hosts.add(name)
        return self.host_specs.get(name)


def _countable(record: RequestRecord | None, key: str) -> RequestRecord | None:
    if record and (record.spec.key != key or any(each.member >= len(record.spec.members) for each in record.debits)):
        raise Unreadable("its stored record contradicts itself; `ringyard audit` says how")
    return record
