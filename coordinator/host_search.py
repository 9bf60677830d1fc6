"""Find the hosts that have some labels or a state, a page at a time, in the shards' tables.

A walk of the store would read every host to find a rare one. Here a page costs a few array operations on each shard.
"""

import bisect
import heapq
from itertools import islice

import numpy as np
from msgspec import Struct

from coordinator.context import Context
from ring.hashring import Ring
from ring.link import Method
from scheduler.hosts import READY, Host
from scheduler.records import bucket_of
from scheduler.selectors import Selector
from scheduler.table import HostTable

Place = tuple[int, str]
"""A host's bucket and name: the order of every list of hosts."""


class HostFilter(Struct, frozen=True):
    selector: Selector = ()
    state: str | None = None

    def passes(self, host: Host) -> bool:
        return self.state in (None, host.record.state) and host.spec.matches(self.selector)


class _Question(Struct, frozen=True):
    epoch: int
    wanted: HostFilter
    after: Place
    count: int


class _Found(Struct, frozen=True):
    places: list[Place]


_SEARCH = Method("search_hosts", _Question, _Found)


class HostSearch:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._names: list[str] = []
        """The table's, when its rows were last put in order."""
        self._places: list[Place] = []
        self._rows = np.zeros(0, np.int64)
        context.link.serve(_SEARCH, self._search)

    async def first(self, ring: Ring, wanted: HostFilter, after: Place, count: int) -> list[Place]:
        question = _Question(ring.epoch, wanted, after, count)
        answers, silence = await self._context.ask_all(ring.members, _SEARCH, question)
        if silence:
            raise silence
        return list(islice(heapq.merge(*(found.places for found in answers.values())), count))

    async def _search(self, question: _Question) -> _Found:
        return await self._context.shard.submit(lambda draft: self._in_table(draft.table, question), question.epoch)

    def _in_table(self, table: HostTable, question: _Question) -> _Found:
        if self._names != table.names:
            self._names = list(table.names)
            self._places = sorted((bucket_of(name), name) for name in table.row_of)
            self._rows = np.array([table.row_of[name] for _, name in self._places], np.int64)
        passing, state = table.labels.matching(question.wanted.selector), question.wanted.state
        if state is not None:
            passing = passing & (table.ready if state == READY else table.unready.get(state, False))
        start = bisect.bisect_right(self._places, question.after)
        found = np.flatnonzero(passing[self._rows[start:]])[: question.count]
        return _Found([self._places[start + index] for index in found.tolist()])
