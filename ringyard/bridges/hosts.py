"""How a platform's machine is named and described as a host."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

Amounts = dict[str, int | Decimal]

PLATFORM = "ringyard/platform"
CLUSTER = "ringyard/cluster"
"""Tells two clusters or clouds apart whose bridges were given one name."""
CORDONED = "ringyard/cordoned"
"""Marks a cordon as the bridge's own, so that it never lifts an admin's."""

_LONGEST_MACHINE_NAME = 180
_MACHINE_NAME = re.compile(rf"[A-Za-z0-9][A-Za-z0-9._:-]{{0,{_LONGEST_MACHINE_NAME}}}")
_PLATFORM_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")
_ID = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,252}")
_SIZES = ("memory", "disk")


@dataclass(frozen=True, slots=True)
class Description:
    resources: Amounts
    labels: dict[str, str]
    reserved: Amounts = field(default_factory=dict)
    overcommit: Amounts = field(default_factory=dict)

    def document(self, name: str) -> dict[str, Any]:
        amounts = {"resources": spelled(self.resources), "reserved": spelled(self.reserved)}
        return {"name": name, **amounts, "overcommit": self.overcommit, "labels": self.labels}


def check_platform(name: str) -> str:
    if not _PLATFORM_NAME.fullmatch(name):
        raise ValueError(f"{name!r} cannot name a platform; use 1 to 63 of A-Z a-z 0-9 . _ -")
    return name


def is_id(text: str) -> bool:
    return bool(_ID.fullmatch(text))


def host_name(machine: str, platform: str) -> str:
    """The suffix keeps a bridge from ever overwriting a host that is not its own."""
    if not _MACHINE_NAME.fullmatch(machine):
        readable = re.sub(r"[^A-Za-z0-9]+", "-", machine)[: _LONGEST_MACHINE_NAME - 20].strip("-")
        machine = f"{readable}-{digest(machine)}".lstrip("-")
    return f"{machine}@{platform}"


def is_on(host: str, platform: str) -> bool:
    return host.endswith(f"@{platform}")


def spelled(amounts: Mapping[str, int | Decimal]) -> dict[str, int | Decimal | str]:
    """Sizes get their unit, since the API takes a small bare number for a slip."""
    return {name: f"{amount}B" if name in _SIZES else amount for name, amount in amounts.items()}


def add(total: Amounts, more: Mapping[str, int | Decimal], sign: int = 1) -> None:
    for name, amount in more.items():
        total[name] = total.get(name, 0) + sign * amount


def excess(amounts: Mapping[str, int | Decimal], cover: Mapping[str, int | Decimal]) -> Amounts:
    return {name: amount - cover.get(name, 0) for name, amount in amounts.items() if amount > cover.get(name, 0)}


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
