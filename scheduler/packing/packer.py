"""Keep a table's scores up to date, a bounded piece at a time. Scores order the hosts, and never decide what fits."""

from enum import Enum, auto
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from scheduler.amounts import GPU
from scheduler.packing.mix import Mix
from scheduler.packing.outlook import Integers, Outlook
from scheduler.packing.rankings import Rankings
from scheduler.packing.states import NO_STATE, Lens, States
from scheduler.requests import Member, RequestSpec

if TYPE_CHECKING:
    from scheduler.table import HostTable

_MOST_RESOURCES = 16
_MOST_TERMS = 32
_ROWS_AT_ONCE = 512
_ROWS_SAMPLED = 2_048
_UNRANKED = 1e9


class Miss(Enum):
    NO_ROOM = auto()
    UNSURE = auto()  # States do not tell, so the caller must look at every host.


class Packer:
    def __init__(self, table: "HostTable") -> None:
        self.touched: set[int] = set()
        """Rows that changed since their state was noted. The table adds to it."""
        self.redescribed = True
        """Set by the table when a host comes, goes, or is described anew."""
        self._table = table
        self._mix = Mix()
        self._rankings = Rankings(States(Lens()), (), None)
        self._backlog: list[int] = []
        self._due = False

    def learn(self, spec: RequestSpec) -> None:
        """Count a request that was placed."""
        for member in spec.members:
            self._due |= self._mix.add(member)

    def best(self, member: Member) -> tuple[int, int] | Miss:
        """The row for one instance, which fits there, and the free share of the device to take, or 0."""
        if member.cells or not self._catch_up():
            return Miss.UNSURE
        rankings = self._rankings
        ranking = rankings.of(member)
        if not ranking.exact:
            return Miss.UNSURE
        scores, state, complete = rankings.standing(ranking)
        if not complete and rankings.outlook is None:  # The tightest of all hosts is cheap to find.
            return Miss.UNSURE
        if scores.item(state) == np.inf:
            return Miss.NO_ROOM if complete else Miss.UNSURE
        row = rankings.states.rows[state][-1]
        spec = self._table.hosts[self._table.names[row]].record.spec
        if spec.overcommit and any(amount > spec.ceiling[name] for name, amount in member.resources.items()):
            return Miss.UNSURE
        if member.where and spec.untolerated(member.where):  # A state does not tell one taint from another.
            return Miss.UNSURE
        return row, ranking.shares.item(state)

    def scores(self, member: Member) -> NDArray[np.float64]:
        """By row, finite, and lower for better. They mean something only where the member fits."""
        slack = self._table.slack
        if not ((self._due or self._rankings.outlook) and self._catch_up() and self._rankings.outlook):
            return slack
        of_row = self._rankings.states.of_row
        scores = self._rankings.standing(self._rankings.of(member))[0].take(of_row, mode="clip")
        return np.where((scores < np.inf) & (of_row != NO_STATE), scores, _UNRANKED + slack)

    def share(self, member: Member, row: int) -> int:
        """The free share of the device to take on a row, as of the last call of `scores`; or 0."""
        rankings = self._rankings
        if rankings.outlook is None or self.redescribed or self.touched or self._backlog:
            return 0
        return int(rankings.of(member).shares[rankings.states.of_row[row]])

    def _catch_up(self) -> bool:
        """Whether every host's state is now known."""
        if self.redescribed or self._due:
            self._revise()
        if not (self.touched or self._backlog):
            return True
        rankings, hosts, names = self._rankings, self._table.hosts, self._table.names
        states, backlog = rankings.states, self._backlog
        backlog += sorted(self.touched)
        self.touched.clear()
        for _ in range(min(len(backlog), _ROWS_AT_ONCE)):
            row = backlog.pop()
            states.update(row, hosts.get(names[row]))
        if len(states.values) != rankings.size:
            self._rankings = Rankings(states, rankings.largest, rankings.outlook)
        elif states.reused:
            rankings.forget(states.reused)
        states.reused.clear()
        if len(backlog) > 2 * len(names):  # Hosts change faster than they are noted.
            self._backlog = sorted(set(backlog))
        return not backlog

    def _revise(self) -> None:
        table, old = self._table, self._rankings
        lens, states, outlook = self._lens(), old.states, old.outlook
        if lens != states.lens:
            states, outlook, self._backlog = States(lens), None, list(range(len(table.names)))
            self.touched.clear()
        states.cover(len(table.names))
        if self._due or states is not old.states:
            fresh = self._outlook(lens)
            outlook = outlook if fresh and outlook and fresh.resembles(outlook) else fresh
        largest = tuple(int(table.columns[resource].capacity.max()) for resource in lens.resources)
        if states is not old.states or outlook is not old.outlook or largest != old.largest:
            self._rankings = Rankings(states, largest, outlook)
        self.redescribed = self._due = False

    def _lens(self) -> Lens:
        columns, terms = self._table.columns, self._rankings.states.lens.terms
        commonest = sorted(columns, key=lambda name: (name != GPU, -columns[name].hosts, name))[:_MOST_RESOURCES]
        if self._due and not set(wanted := self._mix.common_terms(_MOST_TERMS)) <= set(terms):
            terms = wanted
        return Lens(tuple(sorted(commonest)), len(self._table.device_shares), terms)

    def _outlook(self, lens: Lens) -> Outlook | None:
        """None while nothing asks for devices: then the tightest host is the best."""
        counts = {shape: count for shape, count in self._mix.counts.items() if GPU in dict(shape[0])}
        if not (counts and lens.devices and GPU in lens.resources):
            return None
        return Outlook(lens, counts, self._empty_states(lens))

    def _empty_states(self, lens: Lens) -> Integers:
        """Of the hosts with devices, or of an even sample of them. The shares are left out."""
        table = self._table
        rows = np.flatnonzero(table.columns[GPU].capacity)
        rows = rows[:: len(rows) // _ROWS_SAMPLED + 1]
        bits = np.zeros(len(rows), np.int64)
        for index, term in enumerate(lens.terms):
            bits |= table.labels.matching((term,))[rows].astype(np.int64) << index
        return np.stack([bits, *(table.columns[resource].capacity[rows] for resource in lens.resources)], axis=1)
