"""Durations: seconds as a number, or text such as "200ms", "90s", "10m", "2h" or "7d"."""

import re
from decimal import Decimal

from scheduler.errors import Invalid
from scheduler.names import shown

FOREVER = "forever"

_SECONDS = {"": 1.0, "ms": 0.001, "s": 1.0, "m": 60.0, "h": 3600.0, "d": 86400.0}
_DURATION = re.compile(r"([0-9]+\.?[0-9]*|\.[0-9]+)\s*(ms|s|m|h|d|)")
_LONGEST_SECONDS = 36_500 * 86400


def parse_duration(value: object, field: str) -> float:
    """Return seconds."""
    if isinstance(value, str) and len(value) <= 64 and (match := _DURATION.fullmatch(value.strip())):
        value, factor = Decimal(match[1]), _SECONDS[match[2]]
    elif isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        value, factor = Decimal(value), 1.0
    else:
        raise Invalid(f'{field}: {shown(value)} is not a duration; write seconds, or "200ms", "90s", "10m", "2h", "7d"')
    if not value.is_finite() or not 0 <= float(value) * factor <= _LONGEST_SECONDS:
        raise Invalid(f"{field}: a duration must be between 0 and 100 years")
    return float(value) * factor
