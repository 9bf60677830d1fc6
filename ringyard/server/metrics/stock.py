"""What a shard has and uses, summed over whole columns of its table."""

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from scheduler.amounts import units_per_whole
from scheduler.digest import digest_of
from scheduler.table import HostTable

STATES = ("ready", "cordoned", "draining", "lost")
MOST_RESOURCES = 32
"""Users name resources as they like, so only those that the most hosts have are summed."""
_CODES = {state: code for code, state in enumerate(STATES)}


class Stock(Struct, frozen=True):
    """Amounts are as in replies: cores, bytes, counts."""

    hosts: int = 0
    instances: int = 0
    states: dict[str, int] = {}
    capacity: dict[str, float] = {}
    used: dict[str, float] = {}
    """A host that was shrunk below its use counts as full."""
    free: dict[str, float] = {}
    """On ready hosts; and likewise the most that one instance can get."""
    largest: dict[str, float] = {}


def stock_of(table: HostTable) -> Stock:
    def plain(units: dict[str, float] | dict[str, int]) -> dict[str, float]:
        return {name: units[name] / units_per_whole(name) for name, _ in columns}

    columns = sorted(table.columns.items(), key=lambda each: (-each[1].hosts, each[0]))[:MOST_RESOURCES]
    digest = digest_of(table)
    by_state = np.bincount(state_codes(table)[table.present], minlength=len(STATES))
    return Stock(
        hosts=digest.hosts,
        instances=int(table.instances.sum(where=table.present)),
        states=dict(zip(STATES, by_state.tolist(), strict=True)),
        capacity=plain({name: float(column.capacity.sum(dtype=float)) for name, column in columns}),
        used=plain({name: float((column.capacity - column.free).sum(dtype=float)) for name, column in columns}),
        free=plain(digest.total),
        largest=plain(digest.largest),
    )


def state_codes(table: HostTable) -> NDArray[np.uint8]:
    """Each row's index into `STATES`."""
    codes = np.zeros(len(table.names), np.uint8)
    rows = np.flatnonzero(table.present & ~table.ready).tolist()
    codes[rows] = [_CODES[table.hosts[table.names[row]].record.state] for row in rows]
    return codes
