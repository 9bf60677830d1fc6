"""Whom the room that has come free may help. It never says no wrongly, and it costs far less than a try."""

import copy
import math
from collections.abc import Iterable, Iterator

import numpy as np

from coordinator.queue.cohorts import Appetite, Cohort, WaitingRoom
from coordinator.queue.forecast import Promise
from coordinator.queue.running import Running
from scheduler.table import HostTable

_FEW_HOSTS = 4  # Up to here, asking each host is quicker than asking the table.

_Most = list[int] | None
"""For each resource of an appetite, the most that any one host has; None if no host has some of each."""


class Freed:
    """The hosts on which room may have grown. They are kept until a pass has offered them to everybody."""

    def __init__(self) -> None:
        self.hosts: dict[str, None] = {}
        self.serial = 0
        """A cohort that was refused under this number has seen them all."""

    def add(self, hosts: Iterable[str]) -> None:
        self.hosts |= dict.fromkeys(hosts)
        self.serial += 1


class FreedRoom:
    """What those hosts had free at one moment."""

    def __init__(self, table: HostTable, freed: Freed, running: Running, now: float, promise: Promise | None) -> None:
        self._table, self._serial, self._now, self._promise = table, freed.serial, now, promise
        self._names = [name for name in freed.hosts if name in table.row_of and table.ready[table.row_of[name]]]
        self._rows = np.array([table.row_of[name] for name in self._names], np.int64)
        self._weakest = min(map(running.weakest_on, self._names), default=math.inf)
        self._read()

    def anew(self) -> "FreedRoom":
        later = copy.copy(self)
        later._read()
        return later

    def may_help(self, cohort: Cohort) -> bool:
        """For one that sleeps: whether one of its instances might fit, if need be after an eviction."""
        if not self._names or cohort.refused_at == self._serial or not cohort.lacks_room:
            return False
        spec = cohort.spec
        if spec.priority > self._weakest:
            kind = "empty"
        else:
            kind = "spare" if self._promise and self._promise.reservation.binds(spec, self._now) else "free"
        return any(_within(amounts, self._most(appetite, kind)) for appetite, amounts in cohort.needs)

    def helps_any(self, room: WaitingRoom) -> bool:
        return any(self._tempting(room))

    def hopefuls(self, room: WaitingRoom) -> Iterator[Cohort]:
        """The sleepers that it may help. One with several appetites can come more than once."""
        for cohorts in self._tempting(room):
            yield from (cohort for cohort in cohorts if not cohort.awake and self.may_help(cohort))

    def _tempting(self, room: WaitingRoom) -> Iterator[Iterable[Cohort]]:
        kind = "free" if self._weakest == math.inf else "empty"
        for appetite, least in room.least.items() if self._names else ():
            if _within(least, self._most(appetite, kind)):
                yield room.appetites[appetite]

    def _read(self) -> None:
        columns, rows = self._table.columns, self._rows
        free = {resource: column.usable[rows] for resource, column in columns.items()}
        spare = {resource: amounts.copy() for resource, amounts in free.items()}
        reserved = self._promise.usage if self._promise else {}
        for place, name in enumerate(self._names) if reserved else ():
            for resource, used in reserved[name].amounts.items() if name in reserved else ():
                if resource in columns:
                    spare[resource][place] = min(free[resource][place], columns[resource].capacity[rows[place]] - used)
        self._amounts = {"free": free, "spare": spare, "empty": {name: columns[name].ceiling[rows] for name in columns}}
        self._known: dict[tuple[Appetite, str], _Most] = {}

    def _most(self, appetite: Appetite, kind: str) -> _Most:
        try:
            return self._known[appetite, kind]
        except KeyError:
            most = self._known[appetite, kind] = self._measure(appetite, kind)
            return most

    def _measure(self, appetite: Appetite, kind: str) -> _Most:
        (where, resources), amounts, table = appetite, self._amounts[kind], self._table
        if len(self._names) <= _FEW_HOSTS and not any(table.hosts[name].spec.takes(where) for name in self._names):
            return None
        if not all(resource in amounts for resource in resources):
            return None
        wanted = table.labels.taking(where)[self._rows]
        for resource in resources:
            wanted &= amounts[resource] > 0
        return [int(amounts[resource][wanted].max()) for resource in resources] if wanted.any() else None


def _within(amounts: tuple[int, ...], most: _Most) -> bool:
    return most is not None and all(map(int.__le__, amounts, most))
