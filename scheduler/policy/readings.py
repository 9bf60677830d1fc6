"""Readings in memory: named values that expire."""

import heapq
import math
from collections.abc import Mapping
from decimal import Decimal

from msgspec import Struct

from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_key, check_text
from scheduler.policy import documents

Value = bool | float | str
Values = dict[str, Value | None]
"""None withdraws a reading."""


class AgedReading(Struct, frozen=True, array_like=True):
    """A reading on its way to another replica, whose clock differs."""

    value: Value
    seconds_left: float


def check_values(values: Mapping[str, object], field: str = "values") -> Values:
    if len(values) > documents.SITE_READINGS:
        raise TooLarge(f"{field}: {len(values)} readings; the limit is {documents.SITE_READINGS} in a call")
    return {
        check_key(name, field, documents.READING_NAME_CHARS): _checked(value, field, name)
        for name, value in values.items()
    }


def _checked(value: object, field: str, name: str) -> Value | None:
    if isinstance(value, Decimal) and math.isfinite(number := float(value)):  # What JSON gives, nearly always.
        return number
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, str):
        return check_text(value, f"{field}.{name}", documents.READING_TEXT_CHARS)
    if not isinstance(value, int | float | Decimal):
        raise Invalid(f"{field}.{name}: a reading is a number, true, false, text, or null to withdraw it")
    if not math.isfinite(number := float(Decimal(value) if isinstance(value, int) else value)):
        raise Invalid(f"{field}.{name}: a reading must be finite")
    return number


class ReadingSet:
    """The readings of one host, or of the site."""

    __slots__ = ("deadlines", "due", "values")

    def __init__(self) -> None:
        self.values: dict[str, Value] = {}
        self.deadlines: dict[str, float] = {}
        self.due = math.inf
        """No reading runs out before this."""

    def check_room(self, values: Values, most: int, whose: str) -> None:
        if len(self.values) + len(values) > most:
            count = sum(value is not None for value in (self.values | values).values())
            if count > most:
                raise TooLarge(f"values: {whose} would have {count} readings; the limit is {most}")

    def merge(self, values: Values, deadline: float) -> None:
        for name, value in values.items():
            if value is None:
                self.values.pop(name, None)
                self.deadlines.pop(name, None)
            else:
                self.values[name], self.deadlines[name] = value, deadline
        self.due = min(self.due, deadline)

    def expire(self, now: float) -> bool:
        """Whether any ran out."""
        if now < self.due:
            return False
        stale = [name for name, deadline in self.deadlines.items() if deadline <= now]
        for name in stale:
            del self.values[name], self.deadlines[name]
        self.due = min(self.deadlines.values(), default=math.inf)
        return bool(stale)

    def aged(self, now: float) -> dict[str, AgedReading]:
        return {name: AgedReading(value, self.deadlines[name] - now) for name, value in self.values.items()}


class HostReadings:
    """Readings by host key, so that a host that is deleted and added again starts with none."""

    def __init__(self) -> None:
        self.sheets: dict[tuple[str, int], ReadingSet] = {}
        self.changed: set[str] = set()
        """The names of hosts whose readings have changed, until someone clears it."""
        self._alarms: list[tuple[float, tuple[str, int]]] = []

    def of(self, host: tuple[str, int]) -> Mapping[str, Value]:
        sheet = self.sheets.get(host)
        return sheet.values if sheet else {}

    def merge(self, host: tuple[str, int], values: Values, deadline: float) -> None:
        sheet = self.sheets.get(host) or ReadingSet()
        sheet.check_room(values, documents.HOST_READINGS, f"host {host[0]}")
        self.sheets[host] = sheet
        if deadline < sheet.due:
            heapq.heappush(self._alarms, (deadline, host))
        sheet.merge(values, deadline)
        self.changed.add(host[0])

    def take(self, host: tuple[str, int]) -> ReadingSet:
        self.changed.add(host[0])
        return self.sheets.pop(host)

    def expire(self, now: float) -> None:
        alarms = self._alarms
        while alarms and alarms[0][0] <= now:
            due, host = heapq.heappop(alarms)
            sheet = self.sheets.get(host)
            if sheet is None or sheet.due != due:  # An earlier alarm has taken its place.
                continue
            if sheet.expire(now):
                self.changed.add(host[0])
            if sheet.values:
                heapq.heappush(alarms, (sheet.due, host))
            else:
                del self.sheets[host]
