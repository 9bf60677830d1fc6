"""What Nova's filter and weigher ask of Ringyard. It needs nothing of Nova."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ringyard import ApiError, Client, Refused
from ringyard.bridges.hosts import PLATFORM, host_name, is_on, spelled
from ringyard.bridges.ledger import seat_of
from ringyard.bridges.openstack.providers import ALLOCATE, KIND, SEAT, SERVER, amounts_of, is_left_to_nova


class NoHost(Exception):
    pass


@dataclass(frozen=True)
class Boot:
    server: str
    tenant: str
    offers: Mapping[str, Mapping[str, int]]
    """For each compute node that Nova would take, what it would allocate on that node's own provider."""


class Adviser:
    """The client of Nova's filter and weigher. Its answers are compute nodes, best first."""

    def __init__(self, client: Client, platform: str) -> None:
        self._client, self._platform = client, platform

    def rank(self, boot: Boot, most: int) -> list[str]:
        """Where it would go, and where if not there. This holds nothing."""
        ranked: list[str] = []
        left = dict(boot.offers)
        while left and len(ranked) < most:
            try:
                ranked.append(self._submit(boot, list(left), self._demand(boot), dry_run=True))
            except NoHost:
                if not ranked:
                    raise
                break
            del left[ranked[-1]]
        return ranked

    def claim(self, boot: Boot) -> str:
        """The bridge releases the claim when Nova's allocation goes, or never comes."""
        return self._submit(boot, list(boot.offers), self._demand(boot) | {"id": claim_id(boot)})

    def forget(self, boot: Boot) -> None:
        """A server that is scheduled again is moving. What it still has on its old host then counts as others'."""
        self._client.release(claim_id(boot), tenant=boot.tenant)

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
        for instance in usable:
            node, seat = nodes[instance.host], seat_of(request, instance)
            if any(amount > instance.resources.get(name, 0) for name, amount in _essentials(boot.offers[node]).items()):
                raise NoHost(f"the flavor is larger than the member {member} of the request {request_id}")
            # The marker takes no room. Its id lets only one server have the instance.
            marker = {"id": f"nova.{request.uid}.{instance.index}.{member}"[:253], "resources": {}}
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

    def _demand(self, boot: Boot) -> dict[str, Any]:
        """What every offer has in common. The bridge counts the rest, such as devices, once it is allocated."""
        first, *others = boot.offers.values()
        common = {name: min([amount, *(each.get(name, 0) for each in others)]) for name, amount in first.items()}
        return {"resources": spelled(amounts_of(common))}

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
            raise NoHost(str(refusal)) from None


def claim_id(boot: Boot) -> str:
    return f"nova.{boot.server}"


def _essentials(offer: Mapping[str, int]) -> Mapping[str, Any]:
    return {name: amount for name, amount in amounts_of(offer).items() if name in ("cpu", "memory")}
