"""The ring record, and which member owns which name under it."""

from collections.abc import Iterable

from msgspec import Struct
from uhashring import HashRing

from ring.codec import FORMAT


class RingMember(Struct, frozen=True):
    name: str
    url: str
    incarnation: str
    """Names this member's fence. A replica that joins again has a new one."""
    newest_format: int = FORMAT


class RingRecord(Struct, frozen=True):
    members: tuple[RingMember, ...] = ()
    coordinator: str = ""
    vnodes: int = 256
    format: int = FORMAT
    """The level: the format that members write. It rises when a newer release joins, and never falls."""


def successor(record: RingRecord, live: Iterable[RingMember]) -> RingRecord:
    """The record for these live members. A coordinator keeps its role for as long as it stays."""
    members = tuple(sorted(live, key=lambda member: member.name))
    staying = [member.name for member in members if member in record.members]
    candidates = staying or [member.name for member in members]
    coordinator = record.coordinator if record.coordinator in staying else next(iter(candidates), "")
    readable = min((member.newest_format for member in members), default=record.format)
    return RingRecord(members, coordinator, record.vnodes, max(record.format, readable))


class Ring:
    """One version of the ring record. The version is the epoch."""

    def __init__(self, epoch: int, record: RingRecord) -> None:
        self.epoch = epoch
        self.record = record
        self.members = {member.name: member for member in record.members}
        self.coordinator = record.coordinator
        self._hashing = HashRing(list(self.members), vnodes=record.vnodes)

    def owner(self, name: str) -> str:
        return str(self._hashing.get_node(name))

    def by_owner(self, names: Iterable[str]) -> dict[str, list[str]]:
        """The names under each owner, with the owners in ring order."""
        groups: dict[str, list[str]] = {}
        for name in names:
            groups.setdefault(self.owner(name), []).append(name)
        return dict(sorted(groups.items()))
