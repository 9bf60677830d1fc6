"""The commands' output, and amounts, names and counts as people read them.

Invariant: users' text passes through `printable`, so it can never act on a terminal.
"""

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from itertools import compress

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ringyard.api.replies import Amount
from ringyard.client import wire
from scheduler.model.amounts import BYTE_RESOURCES
from scheduler.model.selectors import value_text

_CONTROLS_THAT_JSON_ALLOWS = re.compile(r"[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_GAP = "  "
_progress_wanted = ContextVar("progress_wanted", default=True)


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def say(line: str = "") -> None:
    print(printable(line))


def complain(line: str) -> None:
    print(f"ringyard: {printable(line)}", file=sys.stderr)


def hint(line: str) -> None:
    """A word to a person that is no result, so a pipe does not get it."""
    print(printable(line), file=sys.stderr)


def print_json(document: object) -> None:
    text = msgspec.json.format(wire.encode(document), indent=2).decode()
    escaped = _CONTROLS_THAT_JSON_ALLOWS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
    sys.stdout.flush()
    sys.stdout.buffer.write(f"{escaped}\n".encode())  # JSON is UTF-8, whatever the terminal's encoding.


def print_json_list(items: Iterable[object]) -> None:
    """A list has the shape of the API's last page, so one script reads both."""
    print_json({"items": list(items), "next": None})


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]], optional: Sequence[str] = ()) -> None:
    """An `optional` column is left out if it is empty."""
    Columns().print(headers, rows, optional)


class Columns:
    """A plain table.

    One line a row and nothing cut off, for grep and awk. Rich's tables take minutes over 100,000 rows.

    Rows that come later stand under the same header, which is repeated only when the columns change.
    """

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def print(
        self,
        headers: Sequence[str],
        rows: Iterable[Sequence[object]],
        optional: Sequence[str] = (),
        only: Sequence[bool] | None = None,
    ) -> None:
        cells = [[printable(str(cell)) for cell in row] for row in (headers, *rows)]
        kept = [
            at
            for at, name in enumerate(headers)
            if name not in optional or name in self._widths or any(row[at] for row in cells[1:])
        ]
        head, *body = ([row[at] or "-" for at in kept] for row in cells)
        widths = [
            max(self._widths.get(column[0], 0), *map(cell_len, column)) for column in zip(head, *body, strict=True)
        ]
        if head != list(self._widths):
            Console(soft_wrap=True).print(Text(_padded(head, widths), style="" if _plain() else "bold"))
        self._widths = dict(zip(head, widths, strict=True))
        for line in body if only is None else compress(body, only):
            print(_padded(line, widths))


def _padded(cells: Sequence[str], widths: Sequence[int]) -> str:
    return _GAP.join(cell + " " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)).rstrip()


def _plain() -> bool:
    return bool(os.environ.get("NO_COLOR"))


@contextmanager
def without_progress() -> Iterator[None]:
    token = _progress_wanted.set(False)
    try:
        yield
    finally:
        _progress_wanted.reset(token)


@contextmanager
def progress(title: str, total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Show a bar on standard error, if that is a terminal. Yields the function that advances it."""
    if not (sys.stderr.isatty() and _progress_wanted.get()):
        yield lambda _: None
        return
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    parts = TextColumn(title, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    with Progress(*parts, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=total)
        yield lambda steps: bar.advance(task, steps)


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


def local_time(time: datetime) -> str:
    local = time.astimezone()
    return f"{local:%Y-%m-%d %H:%M}{f':{local:%S}' if local.second else ''} {local:%Z}"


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
