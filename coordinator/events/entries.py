"""Journal entries as events. Made from the entry alone, they and their ids are the same at every replica."""

import re
from functools import cached_property
from typing import NamedTuple

from msgspec import Struct

from ring import codec
from ring.clock import Clock
from ring.journal import Position
from scheduler.model.errors import Invalid
from scheduler.model.names import shown
from scheduler.model.records import Entry
from scheduler.model.requests import PLACED

REQUEST, HOST, POOL = KINDS = "request", "host", "pool"
STREAM = "stream"
CHANGED, RELEASED = "changed", "released"
OPENED, RESET = "opened", "reset"

_ID = re.compile(r"([0-9]{1,10})-([0-9]{1,10})-([0-9]{1,10})(?:-([0-9]{1,16}))?")


class Cursor(NamedTuple):
    """A reader's position in the event stream: a journal entry, and how many of its events have been read."""

    position: Position
    seen: int = 0
    origin: int = 0
    """Which store's journal it points into; 0 stands for the one that is asked."""

    def __str__(self) -> str:
        return f"{self.position.epoch}-{self.position.sequence}-{self.seen}-{self.origin}"


def origin_of(clock: Clock) -> int:
    return int(clock.record.began_at * 1000)


def parse_cursor(text: str, field: str) -> Cursor:
    if not (match := _ID.fullmatch(text)):
        raise Invalid(f"{field}: {shown(text)} is not the id of an event, such as 3-1207-1-1772357400000")
    epoch, sequence, seen, origin = map(int, match.groups("0"))
    return Cursor(Position(epoch, sequence), seen, origin)


class Event(Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    kind: str
    action: str
    name: str | None = None
    tenant: str | None = None


class Filter(NamedTuple):
    kinds: tuple[str, ...] = KINDS
    tenant: str | None = None
    """Narrows requests only: hosts and pools belong to no tenant."""
    name: str | None = None

    def pick(self, events: list[Event]) -> list[Event]:
        kinds, tenant, name = self
        if name is not None:
            events = [event for event in events if event.name == name]
        if tenant is not None:
            events = [event for event in events if event.tenant is None or event.tenant == tenant]
        return events if kinds == KINDS else [event for event in events if event.kind in kinds]


class Commit:
    """One entry. Its events are made once, and only if a stream asks."""

    def __init__(self, position: Position, data: bytes, origin: int) -> None:
        self.position = position
        self._origin = origin
        self._entry = codec.decode(data, Entry)
        self.names = self._entry.names()

    @cached_property
    def events(self) -> list[Event]:
        """Ids count these, and must mean the same to the next release. So anything new goes at the end."""
        entry = self._entry
        became = dict(zip(entry.changed, entry.became, strict=False))
        # What made room goes before what took it.
        requests = [
            *((key, RELEASED) for key in entry.released),
            *((key, became.get(key) or CHANGED) for key in entry.changed),
            *((key, PLACED) for key in entry.placed),
        ]
        facts: list[tuple[str, str, str, str | None]] = []
        for key, action in requests:
            tenant, _, id = key.partition("+")
            facts.append((REQUEST, action, id, tenant))
        for kind, names in ((HOST, entry.hosts), (POOL, entry.pools)):
            facts += [(kind, CHANGED, name, None) for name in dict.fromkeys(names)]
        return [Event(str(Cursor(self.position, seen, self._origin)), *fact) for seen, fact in enumerate(facts, 1)]
