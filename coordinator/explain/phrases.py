"""Parts of the sentences in an explanation."""

import math
from datetime import UTC, datetime

from scheduler.model.amounts import BYTE_RESOURCES, WHOLE, to_text
from scheduler.model.calendar import Occurrence
from scheduler.model.names import listed
from scheduler.model.requests import Constraint, RequestSpec

_SIZES = (("Pi", 2**50), ("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20))


def quoted(constraint: Constraint) -> str:
    return f'"{constraint.describe()}"' + (f" of the group {constraint.group}" if constraint.group else "")


def for_member(spec: RequestSpec, name: str) -> str:
    return f" for {name}" if len(spec.members) > 1 else ""


def as_size(resource: str, units: int) -> int | None:
    """The bytes, if the amount is a size. A resource such as `volume` is one if it was written like one."""
    if resource in BYTE_RESOURCES:
        return units
    return units // WHOLE if units >= 2**24 * WHOLE and units % (2**20 * WHOLE) == 0 else None


def exact_text(resource: str, units: int) -> str:
    size = as_size(resource, units)
    return to_text("disk", size) if size else to_text(resource, units)


def amount_text(resource: str, units: int) -> str:
    """A size that is not round is rounded down, so that what is free never looks enough when it is not."""
    size = as_size(resource, units)
    if size and size % 2**30 and size % 10**9:
        for suffix, unit in _SIZES:
            if size >= unit:
                return f"{size * 100 // unit / 100:g}{suffix}"
    return exact_text(resource, units)


def time_text(time: float) -> str:
    return f"{datetime.fromtimestamp(time, UTC):%Y-%m-%d %H:%M:%S} UTC"


def window_text(occurrence: Occurrence, now: float) -> str:
    """Why a window of the calendar rules a host out."""
    window, started = occurrence.window, occurrence.start <= now
    text = f"it is kept for {listed(window.tenants) if window.tenants else 'maintenance'}"
    text += "" if started else f" from {time_text(occurrence.start)}"
    text += f" until {time_text(occurrence.end)}" if occurrence.end < math.inf else ", with no end"
    text += f" ({window.reason})" if window.reason else ""
    return text if started else f"{text}; work may begin there if its max_runtime ends in time, or if it is preemptible"


def by_evicting(victims: int) -> str:
    return f", by evicting {victims:,} request{'s' * (victims > 1)}" if victims else ""
