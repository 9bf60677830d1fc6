"""The calendar: windows of time in which some hosts are kept for some tenants, or for nobody.

The API calls a window a reservation. In the code that word is the queue's, for the room that it keeps for a waiter.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, structs

from scheduler.model.config import Config
from scheduler.model.errors import Invalid
from scheduler.model.hosts import HOST_LABEL, HostSpec
from scheduler.model.requests import RequestRecord, RequestSpec
from scheduler.model.selectors import Requirement, Selector

WINDOW = "reservation"
"""The kind of its config document, and the first part of its name among a refusal's reasons."""

LAST_TIME = 32_503_679_999.0  # The end of the year 2999.
_SHORTEST_PERIOD_SECONDS = 1.0
_PER_SECOND = 1_000


class Span(NamedTuple):
    """From its start, and up to but not including its end."""

    start: float
    end: float


class Window(Struct, frozen=True, omit_defaults=True):
    """Hosts that only `tenants` get for a time. Times are the cluster's, in whole milliseconds."""

    where: Selector
    start: float
    end: float = math.inf
    every: float = 0.0
    """The period, which is longer than the window; 0 if it does not repeat."""
    tenants: tuple[str, ...] = ()
    """Sorted. None at all is maintenance."""
    hosts: tuple[str, ...] = ()
    """Those that were chosen for a `count`, sorted. They take the place of `where`."""
    reason: str = ""

    @property
    def selector(self) -> Selector:
        return (Requirement(HOST_LABEL, "in", self.hosts),) if self.hosts else self.where

    def covers(self, host: HostSpec) -> bool:
        return host.name in self.hosts if self.hosts else host.matches(self.where)

    def span_at(self, now: float) -> Span | None:
        """The occurrence that is under way, or else the next. None once the last has ended."""
        if now < self.end:
            return Span(self.start, self.end)
        if not self.every:
            return None
        shift = ((now - self.end) // self.every + 1) * self.every
        return Span(self.start + shift, self.end + shift)

    def coincides(self, other: "Window", now: float) -> bool:
        """Whether both are ever under way at once, from now on."""
        if self.every and other.every:
            # Over time, the other's starts fall at every distance from ours that is a multiple of the periods' divisor.
            step = math.gcd(_ticks(self.every), _ticks(other.every))
            offset = _ticks(other.start - self.start) % step
            return offset < _ticks(self.end - self.start) or step - offset < _ticks(other.end - other.start)
        single, rest = (other, self) if self.every else (self, other)
        span = rest.span_at(max(single.start, now))
        return now < single.end and span is not None and span.start < single.end


class Occurrence(NamedTuple):
    """A window's present or next time."""

    name: str
    window: Window
    start: float
    end: float

    @property
    def cause(self) -> str:
        return f"{WINDOW}:{self.name}"


class Calendar:
    """The windows as they stand at one moment."""

    def __init__(self, windows: Mapping[str, Window], now: float) -> None:
        self.windows = windows
        self.now = now
        coming = (Occurrence(name, each, *span) for name, each in windows.items() if (span := each.span_at(now)))
        self.occurrences = sorted(coming, key=lambda each: (bool(each.window.tenants), each.start, each.name))
        """Maintenance first, since it wins."""

    def at(self, time: float) -> "Calendar":
        return Calendar(self.windows, time)

    @property
    def under_way(self) -> list[Occurrence]:
        return [each for each in self.occurrences if each.start <= self.now]

    @property
    def next_change(self) -> float:
        """When a window next starts or ends."""
        return min((each.end if each.start <= self.now else each.start for each in self.occurrences), default=math.inf)

    def on(self, host: HostSpec) -> list[Occurrence]:
        return [each for each in self.occurrences if each.window.covers(host)]

    def closed_to(self, spec: RequestSpec, started_at: float | None = None) -> Iterator[Occurrence]:
        """The windows on whose hosts this work may take no room now. By default it starts now."""
        latest_end = (self.now if started_at is None else started_at) + (spec.max_runtime or math.inf)
        gone_by = self.now if spec.preemptible else max(latest_end, self.now)
        for each in self.occurrences:
            if (each.start <= self.now or each.start < gone_by) and spec.tenant not in each.window.tenants:
                yield each

    def remainder(self, record: RequestRecord) -> RequestSpec:
        """Running work as a request that would start now, and reach its `max_runtime` when this does."""
        spec = record.spec
        if not spec.max_runtime:
            return spec
        return structs.replace(spec, max_runtime=max(record.started_at + spec.max_runtime - self.now, 1 / _PER_SECOND))


def check_times(window: Window) -> None:
    if not window.start < window.end:
        raise Invalid("end: must be after start, which is now unless it is given")
    if window.every and window.end == math.inf:
        raise Invalid("end: this field is required with `every`")
    if window.every and not (window.every >= _SHORTEST_PERIOD_SECONDS and window.every > window.end - window.start):
        raise Invalid("every: must be longer than the time from start to end, and at least a second")


def calendar_in(config: Config, now: float) -> Calendar | None:
    """None if there is no window."""
    windows = config.of(WINDOW, Window)
    return Calendar(windows, now) if windows else None


def _ticks(seconds: float) -> int:
    return round(seconds * _PER_SECOND)
