"""What every inventory format is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ringyard.bridges.hosts import CORDONED

CORDON_MARK = f"labels.{CORDONED}"


@dataclass(frozen=True, slots=True)
class InventoryEntry:
    """A host, a pool or some work as the API takes it, and its place in a file for messages."""

    document: dict[str, Any]
    place: str
    headers: Mapping[str, str] | None = None
    """In a table, the column of each field, such as `reserved.cpu`."""
    cordoned: bool = False
    complete: tuple[str, ...] = ()
    """The fields that the file would give if the host had them. `labels.feature/` stands for all that start so."""

    def covers(self, section: str, key: str) -> bool:
        name = f"{section}.{key}"
        return any(name.startswith(each) if each.endswith("/") else name == each for each in self.complete)


class ColumnReading(NamedTuple):
    source: str
    header: str
    meaning: str
    example: str


@dataclass
class Inventory:
    hosts: list[InventoryEntry] = field(default_factory=list)
    pools: list[InventoryEntry] = field(default_factory=list)
    work: list[InventoryEntry] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """How the files were understood, so that a user can spot a misspelled column."""
    columns: list[ColumnReading] = field(default_factory=list)

    def extend(self, other: "Inventory") -> None:
        self.hosts += other.hosts
        self.pools += other.pools
        self.work += other.work
        self.notes += other.notes
        self.columns += other.columns
