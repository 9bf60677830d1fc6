"""Everything that can be overbooked is a counter: a host's resource, a device, a cell's resource, or a pool's.

Amounts are whole thousandths.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

from chaos.checker.evidence import Document
from chaos.checker.inventory import Inventory, matches

WHOLE = 1000


class Key(NamedTuple):
    scope: Literal["host", "device", "cell", "pool", "tenant"]
    name: str
    resource: str
    number: int = 0

    def __str__(self) -> str:
        part = f"{self.scope} {self.number} of host" if self.scope in ("device", "cell") else self.scope
        return f"{self.resource} of {part} {self.name}"


Claims = Counter[Key]


def thousandths(amount: float) -> int:
    return round(amount * WHOLE)


def shown(amount: int) -> str:
    return str(amount // WHOLE if amount % WHOLE == 0 else amount / WHOLE)


def members_of(request: Document) -> dict[str, Document]:
    return {member.get("name", "main"): member for member in request.get("members", [request])}


def cells_of(host: Document) -> list[Document]:
    """A host that lists no cells is one cell."""
    return host.get("cells") or [host["resources"]]


def claims_of(request: Document, instances: list[Document]) -> Claims:
    members = members_of(request)
    claims: Claims = Counter()
    for instance in instances:
        for key, amount in instance_claims(members.get(instance["member"], {}), instance):
            claims[key] += amount
    return claims


def instance_claims(member: Document, instance: Document) -> Iterator[tuple[Key, int]]:
    host, cells = instance["host"], instance.get("cells", ())
    for resource, number in member.get("resources", {}).items():
        amount = thousandths(number)
        yield Key("host", host, resource), amount
        for cell in cells:
            yield Key("cell", host, resource, cell), amount // len(cells)
        for device in instance.get("gpus", ()) if resource == "gpu" else ():
            yield Key("device", host, resource, device), min(amount, WHOLE)
    for resource, number in member.get("shared", {}).items():
        if pool := instance.get("pools", {}).get(resource):
            yield Key("pool", pool, resource), thousandths(number)


def worst_claim(request: Document, key: Key, inventory: Inventory) -> int:
    """The most that a request could take of one counter, wherever it was put."""
    total = 0
    for member in members_of(request).values():
        amounts = member.get("shared" if key.scope == "pool" else "resources", {})
        if key.resource in amounts and (
            key.scope == "pool" or matches(member.get("where"), inventory.labels[key.name])
        ):
            total += member.get("count", 1) * thousandths(amounts[key.resource])
    return total


def capacities(key: Key, inventory: Inventory, start: float, end: float) -> list[int]:
    """Every capacity that the counter may have had between the two moments."""
    register = (inventory.pools if key.scope == "pool" else inventory.hosts)[key.name]
    return [_capacity(key, description) if description else 0 for description in register.during(start, end)]


def _capacity(key: Key, description: Document) -> int:
    whole = thousandths(description["resources"].get(key.resource, 0))
    if key.scope == "device":
        return WHOLE if 0 <= key.number < whole // WHOLE else 0
    if key.scope == "cell":
        cells = cells_of(description)
        return thousandths(cells[key.number].get(key.resource, 0)) if 0 <= key.number < len(cells) else 0
    return whole
