"""Exact amounts and durations, and how they are read from text.

Data is always counted in bytes, and a flow of data in bytes a second, so that "8Mb/s", "1MB/s" and "1M" are one amount.
A spelling that could mean either bits or bytes is refused.

Inside, an amount is a whole number of units: bytes for sizes, thousandths for all else. A duration is a number of
seconds, or text such as "200ms", "90s", "10m", "2h" or "7d".
"""

import math
import re
from collections.abc import Mapping
from decimal import Decimal, InvalidOperation
from fractions import Fraction
from functools import lru_cache

from scheduler.model import limits
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_key, shown

Amounts = dict[str, int]

GPU = "gpu"
GPU_MEMORY = "gpu_memory"
PINNED_CPU = "PCPU"
"""OpenStack's dedicated cores. A host has them apart from its `cpu`, but a tenant is charged `cpu` for them too."""
BYTE_RESOURCES = frozenset({"memory", "disk", GPU_MEMORY})
CELL_RESOURCES = ("cpu", "memory")
"""What a NUMA cell has, besides devices."""
WHOLE = 1000
"""Units in one core, one device, or one of any resource that is not counted in bytes."""
LEAST_SHARE = 1

_SPELLINGS = (int, float, Decimal, str)
_SMALLEST_BARE_SIZE = 16 * 2**20
_LONGEST_NUMBER = 64
_AMOUNT = re.compile(r"([+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)\s*([A-Za-z/ ]*)")
_FACTORS: dict[str, Fraction | int] = {"": 1, "B": 1, "m": Fraction(1, 1000), "k": 1000, "kB": 1000}
for _power, _prefix in enumerate("KMGTP", start=1):
    _FACTORS |= dict.fromkeys((_prefix, f"{_prefix}B"), 1000**_power)
    _FACTORS |= dict.fromkeys((f"{_prefix}i", f"{_prefix}iB"), 1024**_power)

_PREFIX = "(k|[KMGTP]i?|)"
_DATA_RATE = re.compile(_PREFIX + r"(b|bits?|B|[Bb]ytes?)(?:/s|/sec|ps)")
_COUNT_RATE = re.compile(r"([kKM]?) ?(?i:iops)|([kK]?)/s")
_BITS_OR_BYTES = re.compile(r"(?i:([kmgtp]i?|)(?:b|bits?)?(/s|/sec|ps)?)")
_NAME_WITH_UNIT = re.compile(r"(?i)(?:.*[^a-z])?[kmgt]i?(?:bps|bits?|b)(?:[/_]?s)?")
_NEVER_RATES = BYTE_RESOURCES | {"cpu", GPU}


def units_per_whole(resource: str) -> int:
    return 1 if resource in BYTE_RESOURCES else WHOLE


def is_rate(unit: str) -> bool:
    return bool(_DATA_RATE.fullmatch(unit) or _COUNT_RATE.fullmatch(unit))


def parse_amount(resource: str, value: object, field: str) -> int:
    """Read a number or a string such as "500m" or "4 GiB" as units of `resource`."""
    if isinstance(value, bool) or not isinstance(value, _SPELLINGS):
        raise Invalid(f'{field}: expected a number or a string such as "4Gi", got {shown(value)}')
    try:
        return _parse(resource, _as_text(value))
    except ValueError as error:
        raise Invalid(f"{field}: {shown(value)} {error}") from None


def parse_amounts(values: Mapping[str, object], field: str) -> Amounts:
    """Read a map of resources, in name order so that equal maps are stored alike."""
    if len(values) > limits.RESOURCES:
        raise TooLarge(f"{field}: {len(values)} resources; the limit is {limits.RESOURCES}")
    return {
        check_key(name, field, limits.RESOURCE_NAME_CHARS): parse_amount(name, values[name], f"{field}.{name}")
        for name in sorted(values)
    }


@lru_cache(maxsize=2**15)
def parse_quantity(text: str) -> Fraction | None:
    """Text such as "2.5", "-3", "64Gi" or "10Gb/s" as an exact number; None if it is no amount."""
    try:
        match = _AMOUNT.fullmatch(_as_text(text))
        return match and _exact(match[1]) * (_FACTORS.get(match[2]) or _rate_factor("", match[1], match[2]))
    except ValueError:
        return None


def lacks_size_unit(text: str) -> bool:
    """Whether it is an amount that nobody would mean in bytes, such as "64" or "512m"."""
    match = _AMOUNT.fullmatch(text.strip())
    return bool(match and match[2] in ("", "m") and 0 < (parse_quantity(text) or 0) < _SMALLEST_BARE_SIZE)


def above_zero(amounts: Amounts) -> Amounts:
    return {resource: amount for resource, amount in amounts.items() if amount}


def as_demand(amounts: Amounts) -> Amounts:
    """What an instance takes from its host, if it asks for these."""
    amounts = above_zero(amounts)
    if GPU_MEMORY in amounts and GPU not in amounts:
        # The memory has to come from some device, which then cannot be given away whole.
        return dict(sorted({**amounts, GPU: LEAST_SHARE}.items()))
    return amounts


def parse_measured(resource: str, value: object, field: str) -> int:
    """Read what was measured. Unlike what is asked for, a number may be as fine or small as it likes: it rounds up."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        return parse_amount(resource, value, field)
    number = Decimal(str(value))
    if not number.is_finite() or not 0 <= number <= limits.AMOUNT:
        raise Invalid(f"{field}: {shown(value)} is not a number from 0 to 2^53")
    return math.ceil(number * units_per_whole(resource))


def parse_ratio(value: object, field: str) -> int:
    """Read an overcommit ratio, in thousandths."""
    if isinstance(value, str) and not value.replace(".", "").isdigit():
        raise Invalid(f"{field}: {shown(value)} is not a plain number such as 1.5")
    ratio = parse_amount("ratio", value, field)
    if ratio == 0:
        raise Invalid(f"{field}: a ratio must be above 0")
    return ratio


def to_number(resource: str, units: int) -> int | Decimal:
    """Units as the plain number that users see: cores, bytes or a count."""
    return units if resource in BYTE_RESOURCES else from_thousandths(units)


def from_thousandths(units: int) -> int | Decimal:
    return units // WHOLE if units % WHOLE == 0 else Decimal(units).scaleb(-3).normalize()


def to_numbers(amounts: Mapping[str, int]) -> dict[str, int | Decimal]:
    return {resource: to_number(resource, units) for resource, units in amounts.items()}


def to_text(resource: str, units: int) -> str:
    """Units in the shortest form that reads back exactly, such as "4Gi" or "0.5"."""
    if resource in BYTE_RESOURCES and units:
        for suffix in ("Pi", "Ti", "Gi", "Mi", "P", "T", "G", "M", "Ki"):
            if units % _FACTORS[suffix] == 0:
                return f"{units // _FACTORS[suffix]}{suffix}"
        return f"{units}B"
    return str(to_number(resource, units))


def _as_text(value: float | Decimal | str) -> str:
    text = str(value).strip()
    if len(text) > _LONGEST_NUMBER:
        raise ValueError(f"is longer than the limit of {_LONGEST_NUMBER} characters")
    return text


@lru_cache(maxsize=4096)
def _parse(resource: str, text: str) -> int:
    match = _AMOUNT.fullmatch(text)
    if not match:
        raise ValueError('is not an amount; write it like 2, 0.5, "500m" or "4Gi"')
    digits, suffix = match.groups()
    amount = _exact(digits) * (_FACTORS.get(suffix) or _rate_factor(resource, digits, suffix))
    if amount < 0:
        raise ValueError("is below 0")
    if amount > limits.AMOUNT:
        raise ValueError("is above the limit of 2^53")
    in_bytes = resource in BYTE_RESOURCES
    if in_bytes and suffix == "m":
        raise ValueError(f'would be thousandths of a byte; did you mean "{digits}Mi"?')
    if in_bytes and not suffix and 0 < amount < _SMALLEST_BARE_SIZE:
        raise ValueError(f'has no unit, so it would be bytes; did you mean "{digits}Mi" or "{digits}Gi"?')
    units = amount * units_per_whole(resource)
    if units.denominator != 1:
        raise ValueError("is not a whole number of bytes" if in_bytes else "is finer than a thousandth")
    if resource == GPU and units > WHOLE and units % WHOLE:
        raise ValueError("is neither whole devices nor a share below 1 of one device")
    return int(units)


def _rate_factor(resource: str, digits: str, unit: str) -> Fraction | int:
    if data := _DATA_RATE.fullmatch(unit):
        if _NAME_WITH_UNIT.fullmatch(resource):
            raise ValueError("would be counted in bytes, but the name gives another unit; write a plain number")
        factor = _FACTORS[data[1]] * (Fraction(1, 8) if data[2] in ("b", "bit", "bits") else 1)
    elif count := _COUNT_RATE.fullmatch(unit):
        factor = _FACTORS[count[1] or count[2] or ""]
    else:
        raise ValueError(f"has the unknown unit {unit!r}{_unit_hint(resource, digits, unit)}")
    if resource in _NEVER_RATES:
        raise ValueError(f"is a rate, which {resource} is not; give the rate a resource of its own")
    return factor


def _unit_hint(resource: str, digits: str, unit: str) -> str:
    doubt = _BITS_OR_BYTES.fullmatch(unit)
    if doubt is None or not (doubt[2] or "b" in unit.lower()):
        return "; use m, k, M, G, T, P, or Ki, Mi, Gi, Ti, Pi, or a rate such as Mb/s, MB/s or IOPS"
    amount = digits + doubt[1].capitalize()
    if resource in _NEVER_RATES:
        return f', which could be bits or bytes; for bytes write "{amount}B"'
    size = "" if doubt[2] else f'"{amount}B" for bytes, '
    return f', which could be bits or bytes; write {size}"{amount}b/s" for bits a second or "{amount}B/s" for bytes'


def _exact(digits: str) -> Fraction:
    try:
        number = Decimal(digits)
    except InvalidOperation:
        raise ValueError("is out of range") from None
    if not number:
        return Fraction(0)
    if abs(number.adjusted()) > _LONGEST_NUMBER:  # 1e999999999 would take minutes to expand.
        raise ValueError("is out of range")
    return Fraction(number)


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
