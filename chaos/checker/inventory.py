"""The checker's model of hosts and pools, and of their counters.

An edit in doubt may land at any later time. Labels are taken never to change.

A counter is anything that can be overbooked: a resource of a host, a cell or a pool, or a device.

Amounts are whole thousandths.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from chaos.checker.evidence import NEVER, Document, target
from chaos.history import Operation

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class Write(Generic[T]):
    value: T
    start: float
    end: float
    """The last moment at which it may land."""


class Register(Generic[T]):
    def __init__(self, initial: T) -> None:
        self._writes = [Write(initial, -1, -1)]

    def write(self, value: T, operation: Operation) -> None:
        self._writes.append(Write(value, operation.invoked, NEVER if operation.in_doubt else operation.completed))

    def during(self, start: float, end: float) -> list[T]:
        """Every value that it may have had at some moment between the two."""
        settled = max(write.start for write in self._writes if write.end < start)
        return [write.value for write in self._writes if write.start < end and write.end >= settled]


class InventoryModel:
    """What the hosts and pools may have been at any time, from the edits that clients made."""

    def __init__(self, operations: Sequence[Operation]) -> None:
        self.hosts: dict[str, Register[Document | None]] = defaultdict(lambda: Register(None))
        self.pools: dict[str, Register[Document | None]] = defaultdict(lambda: Register(None))
        self.cordoned: dict[str, Register[bool]] = defaultdict(lambda: Register(False))
        self.gpu_cordoned: dict[tuple[str, int], Register[bool]] = defaultdict(lambda: Register(False))
        """By host and device."""
        self.labels: dict[str, dict[str, str]] = defaultdict(dict)
        self.reach: dict[str, Document] = defaultdict(dict)
        """By pool, its `where`."""
        for operation in operations:
            if operation.method != "GET" and (operation.in_doubt or operation.status in (200, 201, 204)):
                self._apply(operation)

    def maybe_ready(self, host: str, start: float, end: float) -> bool:
        return any(self.hosts[host].during(start, end)) and not all(self.cordoned[host].during(start, end))

    def surely_ready(self, host: str, start: float, end: float) -> bool:
        return all(self.hosts[host].during(start, end)) and not any(self.cordoned[host].during(start, end))

    def _apply(self, operation: Operation) -> None:
        named = target(operation)
        match named.collection, operation.method, named.action:
            case "hosts", "POST", "":
                for host in operation.body["hosts"]:
                    self._describe(host["name"], host, operation)
            case "hosts", "PUT", "":
                self._describe(named.name, operation.body, operation)
            case "hosts", "DELETE", "":
                self.hosts[named.name].write(None, operation)
                self.cordoned[named.name].write(False, operation)
            case "hosts", "POST", "cordon" | "uncordon" if operation.body:
                for gpu in operation.body["gpus"]:
                    self.gpu_cordoned[named.name, gpu].write(named.action == "cordon", operation)
            case "hosts", "POST", "cordon" | "drain" | "uncordon":
                self.cordoned[named.name].write(named.action != "uncordon", operation)
            case "pools", "PUT", "":
                self.pools[named.name].write(operation.body, operation)
                self.reach[named.name] = operation.body.get("where", {})

    def _describe(self, name: str, host: Document, operation: Operation) -> None:
        self.hosts[name].write(host, operation)
        self.labels[name] = {**host.get("labels", {}), "host": name}


def matches(where: Document | None, labels: dict[str, str]) -> bool:
    return all(
        labels.get(label) in (wanted if isinstance(wanted, list) else [wanted])
        for label, wanted in (where or {}).items()
    )


WHOLE = 1000
USE = "exclusive use"
"""A counter of every host. An instance takes one unit of it, and an exclusive instance takes all."""
_ALL_USE = 10**9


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
    yield Key("host", host, USE), _use_by(member)


def _use_by(member: Document) -> int:
    return _ALL_USE if member.get("exclusive") else 1


def worst_claim(request: Document, key: Key, inventory: InventoryModel) -> int:
    """The most that a request could take of one counter, wherever it was put."""
    total = 0
    for member in members_of(request).values():
        amounts = member.get("shared" if key.scope == "pool" else "resources", {})
        each = _use_by(member) if key.resource == USE else thousandths(amounts.get(key.resource, 0))
        if each and (key.scope == "pool" or matches(member.get("where"), inventory.labels[key.name])):
            total += member.get("count", 1) * each
    return total


def capacities(key: Key, inventory: InventoryModel, start: float, end: float) -> list[int]:
    """Every capacity that the counter may have had between the two moments."""
    register = (inventory.pools if key.scope == "pool" else inventory.hosts)[key.name]
    return [_capacity(key, description) if description else 0 for description in register.during(start, end)]


def _capacity(key: Key, description: Document) -> int:
    if key.resource == USE:
        return _ALL_USE
    whole = thousandths(description["resources"].get(key.resource, 0))
    if key.scope == "device":
        return WHOLE if 0 <= key.number < whole // WHOLE else 0
    if key.scope == "cell":
        cells = cells_of(description)
        return thousandths(cells[key.number].get(key.resource, 0)) if 0 <= key.number < len(cells) else 0
    return whole
