"""Every live request, with what each host and tenant holds. It does no I/O: the office feeds it."""

from collections.abc import Callable
from typing import NamedTuple

from ring import codec
from ring.store import Node
from scheduler.amounts import Amounts
from scheduler.booking import added
from scheduler.hosts import Usage
from scheduler.records import TOMBSTONE, Claim
from scheduler.requests import RequestRecord

Observer = Callable[[str, RequestRecord | None, RequestRecord | None], None]
"""Hears a request's key, and its record before and after. The two may be different holders of the id."""

IDLE = Usage()


class Filed(NamedTuple):
    record: RequestRecord
    claim: Claim


class Roster:
    def __init__(self) -> None:
        self.observers: list[Observer] = []
        self.sweep = 0
        """As it was before the roster was last brought up to date."""
        self.usage: dict[str, Usage] = {}
        """By host."""
        self.used: dict[str, Amounts] = {}
        """By tenant: what counts against its quota."""
        self.nodes: dict[str, Node] = {}
        """Kept encoded, which takes a fifth of the memory."""
        self._by_host: dict[str, dict[str, None]] = {}

    def get(self, key: str) -> Filed | None:
        node = self.nodes.get(key)
        return Filed(codec.decode(node.data, RequestRecord), self.claim(key)) if node else None

    def claim(self, key: str) -> Claim:
        return Claim(self.sweep, self.nodes[key].version)

    def keys_on(self, host: str) -> list[str]:
        return list(self._by_host.get(host, ()))

    def on_host(self, host: str) -> list[Filed]:
        """The requests with an instance there, or one on its way there."""
        return [filed for key in self.keys_on(host) if (filed := self.get(key))]

    def put(self, key: str, node: Node | None) -> None:
        before, after = self.nodes.get(key), None if node is None or node.data == TOMBSTONE else node
        if before == after:
            return
        old, new = (codec.decode(each.data, RequestRecord) if each else None for each in (before, after))
        if after:
            self.nodes[key] = after
        else:
            del self.nodes[key]
        for record, sign in ((old, -1), (new, 1)):
            if record and record.grants:
                self._count(key, record, sign)
        for observer in self.observers:
            observer(key, old, new)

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
        used = self.used.setdefault(spec.tenant, {})
        for resource, amount in record.demand.items():
            used[resource] = used.get(resource, 0) + sign * amount
            if not used[resource]:
                del used[resource]
        if not used:
            del self.used[spec.tenant]
