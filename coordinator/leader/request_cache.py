"""The request cache: every live request, with what each host and tenant holds. The leader feeds it; it does no I/O."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ring import codec
from ring.store import Node
from scheduler.model.amounts import GPU, Amounts
from scheduler.model.booking import added
from scheduler.model.errors import Unreadable
from scheduler.model.groups import groups_in
from scheduler.model.hosts import Usage
from scheduler.model.pools import pools_of
from scheduler.model.records import TOMBSTONE, Claim, live_request
from scheduler.model.requests import RequestRecord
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
        """By tenant: what counts against its quota."""
        self.device_sizes: dict[str, int] = {}
        """The memory of a device, by host, for the hosts that have had GPU work."""
        self.unsized: set[str] = set()
        """Hosts whose size the leader state has yet to read, or to read again."""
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
        return [filed for key in self.keys_on(host) if (filed := self.get(key))]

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

    def set_device_sizes(self, sizes: Mapping[str, int]) -> None:
        """Take in these hosts' sizes, and count the work on them anew."""
        changed = [host for host, size in sizes.items() if size != self._device_size(host)]
        keys = dict.fromkeys(key for host in changed for key in self.keys_on(host))
        records = [filed.record for key in keys if (filed := self.get(key))]
        for record in records:
            self._charge(record, -1)
        self.device_sizes |= sizes
        self.unsized -= sizes.keys()
        for record in records:
            self._charge(record, 1)

    def _device_size(self, host: str) -> int:
        return self.device_sizes.get(host, 0)

    def _count(self, key: str, record: RequestRecord, sign: int) -> None:
        spec = record.spec
        for grant in record.debits:
            self.usage[grant.host] = added(
                self.usage.get(grant.host, IDLE), spec.members[grant.member], grant, sign, False
            )
            keys = self._by_host.setdefault(grant.host, {})
            if sign > 0:
                keys[key] = None
                if GPU in spec.members[grant.member].resources and grant.host not in self.device_sizes:
                    self.unsized.add(grant.host)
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
        for resource, amount in held(record, self._device_size).items():
            used[resource] = used.get(resource, 0) + sign * amount
            if not used[resource]:
                del used[resource]
        if not used:
            del self.used[record.spec.tenant]


def _countable(record: RequestRecord | None, key: str) -> RequestRecord | None:
    if record and (record.spec.key != key or any(each.member >= len(record.spec.members) for each in record.debits)):
        raise Unreadable("its stored record contradicts itself; `ringyard audit` says how")
    return record
