"""What a run saw, as plain data, and its saved form: one JSON object a line, from a header to an end marker.

Times are whole microseconds since the run began. No two are equal, so they also give the order of events.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Literal, TypeVar

import msgspec

FORMAT = 1
FILE_NAME = "history.jsonl"
SECOND = 1_000_000
UNPLANNED_EXIT = "unplanned-exit"
"""The kind of fault that is recorded when a process ends by itself."""
CLOCK_JUMP = "jump-clocks"
"""The kind of fault that moves the cluster's time. From then on, the checker does not rely on the times in replies."""
AUDIT = "AUDIT"
"""The method of an operation that stands for all the calls of one audit. Its reply has the `differences`."""

PhaseName = Literal[
    "set-up", "faults", "healed", "progress", "settling", "listing", "release", "empty", "done", "stalled"
]


class _Line(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="type", tag=str.lower):
    pass


class Header(_Line, frozen=True):
    format: int
    settings: dict[str, Any] = {}
    """What it takes to run it again: the seed, and so on."""


class Operation(_Line, frozen=True):
    """One HTTP call. Without a `status` it got no reply, and `completed` is when the client hung up."""

    client: str
    replica: str
    invoked: int
    completed: int
    method: str
    path: str
    body: Any = None
    status: int | None = None
    reply: Any = None

    @property
    def in_doubt(self) -> bool:
        return self.status is None or self.status == 429 or self.status >= 500

    @property
    def code(self) -> str | None:
        """The code of a problem document."""
        return self.reply.get("code") if isinstance(self.reply, dict) else None


class Fault(_Line, frozen=True):
    kind: str
    target: str
    started: int
    ended: int
    took_effect: bool
    detail: str = ""
    recovered: int | None = None
    """When every replica was next seen ready, in one ring."""
    healed: int | None = None
    """When the faults that struck with it had ended too, which is when recovery began."""


class Ownership(_Line, frozen=True):
    at: int
    epoch: int
    coordinator: str
    hosts: dict[str, int]
    """How many each live replica owns."""


class Phase(_Line, frozen=True):
    at: int
    name: PhaseName


class Finding(_Line, frozen=True):
    """A violation that no reply shows: an error in a replica's log, or a real job that was killed or ran twice."""

    at: int
    kind: Literal["logged-error", "lost", "doubled"]
    summary: str


class Sample(_Line, frozen=True):
    at: int
    memory: dict[str, int]
    """The resident bytes of each replica that is running."""
    nodes: int | None = None
    """ZooKeeper's node count, if it served."""


class End(_Line, frozen=True):
    events: int


Event = Operation | Fault | Ownership | Phase | Finding | Sample
E = TypeVar("E", bound=Event)

_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Event | End).decode


class NotAHistory(ValueError):
    pass


@dataclass
class History:
    settings: dict[str, Any]
    events: list[Event] = field(default_factory=list)
    """In the order in which they ended. The final state is in the reads of the phases `listing` and `empty`."""
    damage: str | None = None
    """Why events may be missing."""

    def all(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def phases(self) -> dict[PhaseName, int]:
        """When each began."""
        return {phase.name: phase.at for phase in self.all(Phase)}

    def to_bytes(self) -> bytes:
        end = [] if self.damage else [End(len(self.events))]
        return b"".join(map(_line, [Header(FORMAT, self.settings), *self.events, *end]))


class Recorder:
    """Keeps a history, and writes each event to `sink` as it comes. `clock` gives monotonic seconds."""

    def __init__(self, settings: dict[str, Any], clock: Callable[[], float], sink: BinaryIO | None = None) -> None:
        self.history = History(settings, damage="it has no end marker")
        self._clock = clock
        self._origin = clock()
        self._last = self._count = 0
        self._sink = sink
        self._write(Header(FORMAT, settings))

    def now(self) -> int:
        self._last = max(self._last + 1, round((self._clock() - self._origin) * SECOND))
        return self._last

    def add(self, event: Event) -> None:
        self.history.events.append(event)
        self._count += 1
        self._write(event)

    def begin(self, phase: PhaseName) -> None:
        self.add(Phase(self.now(), phase))

    def close(self) -> History:
        """Call it once no operation is in flight."""
        self._write(End(self._count))
        self.history.damage = None
        return self.history

    def _write(self, line: _Line) -> None:
        if self._sink:
            self._sink.write(_line(line))
            self._sink.flush()


def load(path: Path) -> History:
    try:
        with path.open("rb") as lines:
            return parse(lines)
    except OSError as error:
        raise NotAHistory(f"cannot read {path}: {error.strerror}") from None
    except NotAHistory as error:
        raise NotAHistory(f"{path}: {error}") from None


def parse(lines: Iterable[bytes]) -> History:
    """A history that is cut short or damaged comes back as far as it can be read, with its `damage`."""
    remaining = (line for line in enumerate(lines, 1) if line[1].strip())
    _, first = next(remaining, (1, b""))
    first = first.removeprefix(b"\xef\xbb\xbf")
    try:
        header = msgspec.json.decode(first, type=Header)
    except (ValueError, RecursionError):
        opening = b'{"type":"header"'
        if first[: len(opening)] == opening[: len(first)]:
            return History({}, damage="line 1 is cut short or damaged")
        raise NotAHistory("it does not begin with the header that `ringyard chaos` writes, in UTF-8") from None
    if header.format != FORMAT:
        raise NotAHistory(f"it has format {header.format}, but this release reads only format {FORMAT}")
    history = History(header.settings)
    history.damage = _read_events(remaining, history.events)
    return history


def _read_events(lines: Iterable[tuple[int, bytes]], events: list[Event]) -> str | None:
    end = None
    for number, line in lines:
        if end:
            return f"line {number} follows the end marker"
        try:
            event = _decode(line)
        except (ValueError, RecursionError) as error:
            return f"line {number} is cut short or damaged ({error})"
        if isinstance(event, End):
            end = event
        else:
            events.append(event)
    if end is None:
        return "it has no end marker"
    return None if end.events == len(events) else f"it has {len(events)} events, but its end marker counts {end.events}"


def _line(line: _Line) -> bytes:
    return _encode(line) + b"\n"
