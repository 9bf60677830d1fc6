"""Respell an amount from a spreadsheet as the API writes it. What could mean two things is refused."""

import re

from scheduler.amounts import BYTE_RESOURCES, is_rate

WORDS_FOR_NO_UNIT = frozenset({"core", "cores", "cpu", "cpus", "vcpu", "vcpus", "gpu", "gpus", "devices", "x"})

_LONGEST = 100
_UNITS = {"b": "B", "bytes": "B", "milli": "m", "millicores": "m", "k": "k"}
for _prefix in "KMGTP":
    _UNITS |= {unit.lower(): unit for unit in (f"{_prefix}B", f"{_prefix}i", f"{_prefix}iB")}
_UNITS |= {unit.lower(): unit for unit in "GTP"}

_AMOUNT = re.compile(r"([0-9.,][0-9.,'\u2019\s]*)([eE][-+]?[0-9]+)?\s*([A-Za-z/]*)")
_GROUPED = re.compile(r"([1-9][0-9]{0,2}([.,'\u2019\s])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_DECIMAL_COMMA = re.compile(r"[0-9]*,[0-9]+")
_ONE_MARK_THEN_THREE_DIGITS = re.compile(r"([1-9][0-9]{0,2})([.,])([0-9]{3})")
# Spreadsheets save a number of twelve digits or more with only its first few.
_ROUNDED_BY_SPREADSHEET = re.compile(r"[0-9][.,][0-9]+E\+1[1-9]", re.IGNORECASE)


def known_unit(text: str, resource: str = "memory") -> str | None:
    """The API's spelling of a unit. Case matters for m and M, and for b and B unless the resource is always bytes."""
    if resource not in BYTE_RESOURCES and (is_rate(text) or text.endswith("b")):
        return text if is_rate(text) else None
    return text if text in ("m", "M") else _UNITS.get(text.lower())


class AmbiguousNumber(ValueError):
    pass


def has_decimal_comma(cell: str) -> bool:
    match = "," in cell and len(cell) <= _LONGEST and _AMOUNT.fullmatch(cell)
    return bool(match and _DECIMAL_COMMA.fullmatch(match[1].rstrip()))


def respell(cell: str, column_unit: str, point_may_group: bool, resource: str, decimal_mark: str = "") -> str:
    """`point_may_group` says that the file may come from a place where 1.024 means 1024; `decimal_mark` settles it.

    Raises ValueError with the rest of a sentence about the cell. A cell that is no number comes back as it is.
    """
    if _ROUNDED_BY_SPREADSHEET.fullmatch(cell):
        raise ValueError("looks rounded by a spreadsheet; write all its digits, or use a unit such as Gi")
    match = len(cell) <= _LONGEST and _AMOUNT.fullmatch(cell)
    if not match:
        return cell
    number, exponent, unit = match[1].rstrip(), match[2], match[3]
    plain = _by_mark(number, decimal_mark) if decimal_mark else _plain_number(number, point_may_group)
    if unit.lower() in WORDS_FOR_NO_UNIT and resource not in BYTE_RESOURCES:
        return plain + (exponent or "")
    return plain + (exponent or "") + ((known_unit(unit, resource) or unit) if unit else column_unit)


def _by_mark(number: str, mark: str) -> str:
    whole, found, fraction = number.partition(mark)
    grouped = _GROUPED.fullmatch(whole)
    if grouped and not grouped[3]:
        whole = whole.replace(grouped[2], "")
    if not (whole + fraction).isdigit():
        raise ValueError(f"is not a number whose decimal mark is {mark!r}")
    return f"{whole}.{fraction}" if found else whole


def _plain_number(number: str, point_may_group: bool) -> str:
    if match := _ONE_MARK_THEN_THREE_DIGITS.fullmatch(number):
        whole, mark, rest = match.groups()
        if mark == "," or point_may_group:
            raise AmbiguousNumber(
                f"is ambiguous: {mark!r} may group thousands or mark decimals; "
                f"write {whole}{rest} or {whole}{mark}{rest}0"
            )
        return number
    if match := _GROUPED.fullmatch(number):
        return match[1].replace(match[2], "") + (f".{match[3]}" if match[3] else "")
    return number.replace(",", ".") if _DECIMAL_COMMA.fullmatch(number) else number
