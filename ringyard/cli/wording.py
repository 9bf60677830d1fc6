"""Amounts, names and counts as people read them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal

from ringyard.api.replies import Amount
from scheduler.amounts import BYTE_RESOURCES
from scheduler.selectors import value_text

_USUAL_RESOURCES = ("cpu", "memory", "disk", "gpu", "gpu_memory")
_SIZES = (("Pi", 2**50), ("Ti", 2**40), ("Gi", 2**30), ("Mi", 2**20), ("Ki", 2**10))
_DIGITS = re.compile(r"([0-9]+)")


def amount_text(resource: str, amount: Amount) -> str:
    """Sizes are rounded to two decimals; JSON output has them exactly. Any whole number of Mi from 16 is a size."""
    if resource in BYTE_RESOURCES or (amount >= 2**24 and amount % 2**20 == 0):
        for suffix, size in _SIZES:
            if amount >= size:
                return f"{(Decimal(amount) / size).quantize(Decimal('0.01')).normalize():f}{suffix}"
    return f"{Decimal(amount).normalize():f}"


def amounts_text(amounts: Mapping[str, Amount]) -> str:
    return ",".join(f"{resource}={amount_text(resource, amounts[resource])}" for resource in in_usual_order(amounts))


def labels_text(labels: Mapping[str, str]) -> str:
    # Every host has the label `host`, which only repeats its name.
    return ",".join(f"{key}={value}" for key, value in sorted(labels.items()) if key != "host")


def use_text(resource: str, used: Mapping[str, Amount], capacity: Mapping[str, Amount]) -> str:
    amounts = used.get(resource, 0), capacity.get(resource, 0)
    return "/".join(amount_text(resource, amount) for amount in amounts) if any(amounts) else ""


def selector_text(where: str | Mapping[str, str | Sequence[str]]) -> str:
    if isinstance(where, str):
        return where
    listed = {key: [*map(value_text, [each] if isinstance(each, str) else each)] for key, each in where.items()}
    return ",".join(
        f"{key}={values[0]}" if len(values) == 1 else f"{key} in ({','.join(values)})" for key, values in listed.items()
    )


def some_of(names: Iterable[str], most: int = 3) -> str:
    """The first few names, and how many more there are."""
    ordered = sorted(set(names), key=natural_order)
    return ",".join([*ordered[:most], f"+{len(ordered) - most}"] if len(ordered) > most else ordered)


def in_usual_order(resources: Iterable[str]) -> list[str]:
    present = set(resources)
    return [name for name in _USUAL_RESOURCES if name in present] + sorted(present.difference(_USUAL_RESOURCES))


def natural_order(name: str) -> list[str | int]:
    """A sort key that puts h2 before h10."""
    return [int(part) if index % 2 else part for index, part in enumerate(_DIGITS.split(name))]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
