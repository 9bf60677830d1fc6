"""What the hosts and pools may have looked like at any time, from the edits that clients made.

An edit in doubt may land at any later time. Labels are taken never to change.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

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


class Inventory:
    def __init__(self, operations: Sequence[Operation]) -> None:
        self.hosts: dict[str, Register[Document | None]] = defaultdict(lambda: Register(None))
        self.pools: dict[str, Register[Document | None]] = defaultdict(lambda: Register(None))
        self.cordoned: dict[str, Register[bool]] = defaultdict(lambda: Register(False))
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
