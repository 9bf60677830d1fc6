"""A shard's part of the heat map: two bytes for each host, taken from whole columns of its table."""

import hashlib
from itertools import compress

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from ringyard.server.metrics.stock import state_codes
from scheduler.hosts import HOST_LABEL
from scheduler.selectors import Selector
from scheduler.table import HostTable, ResourceColumn

LACKS = 255
"""In place of a percentage, for a host without the resource."""


class HeatQuestion(Struct, frozen=True):
    resource: str = ""
    """Empty for each host's fullest."""
    by: str = ""
    where: Selector = ()
    known: tuple[str, ...] = ()
    """The stamps of layouts that the page already has."""


class Layout(Struct, frozen=True):
    names: str
    """One to a line, which is far cheaper to pass on than a list."""
    values: list[str | None]
    codes: bytes
    """Each host's index into `values`, as little-endian 32-bit integers."""


class Heat(Struct, frozen=True):
    stamp: str
    layout: Layout | None
    use: bytes
    state: bytes
    """Indices into `STATES`."""
    resources: list[str]
    labels: list[str]


def heat_of(shard: str, table: HostTable, question: HeatQuestion) -> Heat:
    shown = table.present & table.labels.matching(question.where)
    names = "\n".join(compress(table.names, shown.tobytes()))
    label = table.labels.columns.get(question.by)
    values: list[str | None] = list(label.values) if label else [None]
    codes = (label.codes[shown] if label else np.zeros(np.count_nonzero(shown))).astype("<i4").tobytes()
    stamp = hashlib.sha256(f"{shard}\n{values}\n{names}\n".encode() + codes).hexdigest()[:16]
    columns = [column for name, column in table.columns.items() if question.resource in ("", name)]
    return Heat(
        stamp,
        None if stamp in question.known else Layout(names, values, codes),
        _highest_percent(columns, len(shown))[shown].tobytes(),
        state_codes(table)[shown].tobytes(),
        list(table.columns),
        [key for key in table.labels.columns if key != HOST_LABEL],
    )


def _highest_percent(columns: list[ResourceColumn], rows: int) -> NDArray[np.uint8]:
    """0 and 100 are kept for hosts that are exactly idle and full."""
    highest = np.full(rows, -1.0)
    for column in columns:
        share = np.divide(
            column.capacity - column.free, column.capacity, np.full(rows, -1.0), where=column.capacity > 0
        )
        np.maximum(highest, share, out=highest)
    percent = np.clip(np.rint(highest * 100), highest > 0, 100 - (highest < 1))
    return np.where(highest < 0, LACKS, percent).astype(np.uint8)
