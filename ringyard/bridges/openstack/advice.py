"""What Nova's filter and weigher ask of Ringyard. It needs nothing of Nova."""

import json
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ringyard import ApiError, Client, Refused
from ringyard.bridges.hosts import PLATFORM, Amounts, add, excess, host_name, is_on, spelled
from ringyard.bridges.ledger import seat_of, section
from ringyard.bridges.openstack.providers import ALLOCATE, KIND, SEAT, SERVER, amounts_of, is_left_to_nova


class NoHost(Exception):
    """`code` is that of Ringyard's refusal, if there was one."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


@dataclass(frozen=True)
class Offer:
    """What Nova would allocate for a server on one compute node."""

    resources: Amounts
    shared: Amounts = field(default_factory=dict)
    preference: tuple[float, ...] = ()
    """Nodes with a higher one are tried first."""


def offer_of(root: str, allocations: Mapping[str, Any], preference: tuple[float, ...] = ()) -> Offer:
    """From an allocation candidate. It does not say which providers share; Nova takes only disk from those."""
    offer = Offer({}, {}, preference)
    for provider, allocation in allocations.items():
        for name, amount in amounts_of(allocation["resources"]).items():
            add(offer.shared if name == "disk" and provider != root else offer.resources, {name: amount})
    return offer


@dataclass(frozen=True)
class Boot:
    """A server that Nova is scheduling."""

    server: str
    tenant: str
    offers: Mapping[str, Offer]
    """By compute node."""
    is_move: bool = False


class Adviser:
    """The client of Nova's filter and weigher. Its answers are compute nodes, best first."""

    def __init__(self, client: Client, platform: str) -> None:
        self._client, self._platform = client, platform

    def rank(self, boot: Boot, most: int) -> list[str]:
        """Where it would go, and where if not there. This holds nothing."""
        ranked: list[str] = []
        for offer, nodes in _alike(boot.offers):
            while nodes and len(ranked) < most:
                try:
                    ranked.append(self._submit(boot, nodes, _demand(offer), dry_run=True))
                except NoHost:
                    break
                nodes.remove(ranked[-1])
        return ranked

    def claim(self, boot: Boot) -> str:
        """Earlier claims of the server stay. The bridge releases each that Nova's allocation leaves unused."""
        refusals = []
        for offer, nodes in _alike(boot.offers):
            try:
                return self._claim_among(boot, offer, nodes)
            except NoHost as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def seats(self, boot: Boot, request_id: str, member: str) -> tuple[str, list[str]]:
        """Take an instance of a request that is already placed. Also return the nodes of all of the member's."""
        try:
            request = self._client.get_request(request_id, tenant=boot.tenant)
        except ApiError as error:
            if error.code not in ("not_found", "invalid"):
                raise
            raise NoHost(f"the tenant {boot.tenant} has no request {request_id!r}") from None
        if not is_left_to_nova(request):
            raise NoHost(f'the request {request_id} needs the annotation "{KIND}": {{"{ALLOCATE}": false}}')
        nodes = {host_name(node, self._platform): node for node in boot.offers}
        instances = [each for each in request.instances if each.member == member and is_on(each.host, self._platform)]
        usable = [each for each in instances if each.host in nodes]
        shared = next((each.shared for each in request.members if each.name == member), {})
        for instance in usable:
            node, seat = nodes[instance.host], seat_of(request, instance)
            offer = boot.offers[node]
            more = Offer(excess(offer.resources, instance.resources), excess(offer.shared, shared))
            may_add = set() if "disk" in {*instance.resources, *shared} else {"disk"}
            if over := sorted({*more.resources, *more.shared} - may_add):
                raise NoHost(f"the flavor has more {', '.join(over)} than the member {member} of {request_id}")
            # The marker takes only the disk that the member leaves out. Its id lets one server have the instance.
            marker = {"id": f"nova.{request.uid}.{instance.index}.{member}"[:253], **_demand(more)}
            try:
                self._submit(boot, [node], marker, {SEAT: seat})
            except ApiError as error:
                if error.code != "id_conflict":
                    raise
            else:
                return node, list(dict.fromkeys(nodes[each.host] for each in usable))
        raise NoHost(
            f"the {request.state} request {request_id} has no free instance of {member} on a host that Nova offers"
        )

    def _claim_among(self, boot: Boot, offer: Offer, nodes: list[str]) -> str:
        named = {"id": f"nova.{boot.server}.{secrets.token_hex(4)}"}
        try:
            return self._submit(boot, nodes, _demand(offer) | named)
        except NoHost as refusal:
            if refusal.code != "quota" or not boot.is_move:
                raise
            # The server must not count twice against the quota: claim only what it grows by.
            had, hosts = self._holdings(boot)
            if not (hosts and (nodes := self._targets(boot, offer, nodes, hosts))):
                raise
        growth = Offer(excess(offer.resources, had.resources), excess(offer.shared, had.shared))
        return self._submit(boot, nodes, _demand(growth) | named)

    def _holdings(self, boot: Boot) -> tuple[Offer, set[str]]:
        """What the server's claims add up to, and their hosts."""
        total, hosts = Offer({}), set()
        for request in self._client.list_requests(tenant=boot.tenant, state="placed"):
            if section(request, KIND).get(SERVER) == boot.server:
                add(total.resources, request.members[0].resources)
                add(total.shared, request.members[0].shared)
                hosts.add(request.instances[0].host)
        return total, hosts

    def _targets(self, boot: Boot, offer: Offer, nodes: list[str], sources: set[str]) -> list[str]:
        """The nodes that have room for the whole server, and are in no class of its tenant's that it is not in now."""
        fitting = {
            host.name
            for host in self._client.list_hosts(selector=f"{PLATFORM}={self._platform}")
            if not excess(offer.resources, excess(host.capacity, host.used))
        }
        for where in self._classes(boot.tenant):
            if sources.isdisjoint(inside := {host.name for host in self._client.list_hosts(selector=where)}):
                fitting -= inside
        return [node for node in nodes if host_name(node, self._platform) in fitting]

    def _classes(self, name: str | None) -> Iterator[str]:
        """The selectors of a tenant's classes, and of its parents'."""
        tenants = {tenant.name: tenant for tenant in self._client.list_tenants()}
        while name and (tenant := tenants.get(name)):
            yield from (_as_text(each.where) for each in tenant.classes)
            name = tenant.parent

    def _submit(
        self,
        boot: Boot,
        nodes: Sequence[str],
        fields: Mapping[str, Any],
        notes: Mapping[str, str] | None = None,
        dry_run: bool = False,
    ) -> str:
        by_host = {host_name(node, self._platform): node for node in nodes}
        about = {"platform": self._platform, SERVER: boot.server, **(notes or {})}
        where = {PLATFORM: self._platform, "host": list(by_host)}
        document = {"tenant": boot.tenant, "where": where, "annotations": {KIND: about}, **fields}
        try:
            return by_host[self._client.submit(document, dry_run=dry_run).instances[0].host]
        except Refused as refusal:
            raise NoHost(str(refusal), refusal.code) from None


def _alike(offers: Mapping[str, Offer]) -> list[tuple[Offer, list[str]]]:
    """Each distinct offer with its nodes, the preferred first."""
    groups: list[tuple[Offer, list[str]]] = []
    for node, offer in offers.items():
        if (nodes := next((nodes for known, nodes in groups if known == offer), None)) is None:
            groups.append((offer, nodes := []))
        nodes.append(node)
    return sorted(groups, key=lambda group: group[0].preference, reverse=True)


def _as_text(where: str | Mapping[str, Any]) -> str:
    if isinstance(where, str):
        return where
    return ", ".join(f"{key} in ({json.dumps(each, ensure_ascii=False)[1:-1]})" for key, each in where.items())


def _demand(offer: Offer) -> dict[str, Any]:
    return {"resources": spelled(offer.resources)} | ({"shared": spelled(offer.shared)} if offer.shared else {})
