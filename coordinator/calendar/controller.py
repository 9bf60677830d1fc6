"""The calendar controller: evicts preemptible work when a window starts, and wakes the waiters when one ends.

It keeps nothing that a new leader would miss: whatever is preemptible and on a host that is closed to it must go.
"""

import asyncio
import math
from collections.abc import Callable
from itertools import islice

from coordinator.calendar.windows import hosts_in
from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.routing.edits import ConfigEdits
from ring.errors import Fault
from ring.tasks import wait_at_most
from scheduler.model.calendar import WINDOW, Calendar, Occurrence, calendar_in
from scheduler.model.config import ConfigChange
from scheduler.model.records import Entry
from scheduler.model.requests import RequestRecord
from scheduler.placement.table import HostTable
from scheduler.plan.plan import Change, Plan

KEPT_SECONDS = 86_400.0
"""How long a window that has ended is still listed."""
_CHECK_SECONDS, _RETRY_SECONDS, _SHORTEST_PAUSE_SECONDS = 1.0, 0.2, 0.001
_REQUESTS_PER_ROUND = 500


def evicting_window(record: RequestRecord, calendar: Calendar, table: HostTable) -> Occurrence | None:
    """The window under way that this work has to leave."""
    hosts = [table.hosts[each.host].spec for each in record.unfinished if each.host in table.hosts]
    closed = calendar.closed_to(record.spec) if record.spec.preemptible else ()
    return next((each for each in closed if any(map(each.window.covers, hosts))), None)


class CalendarController:
    def __init__(
        self, context: Context, leader: LeaderState, applier: Applier, config: ConfigEdits, wake: Callable[[], None]
    ) -> None:
        """`wake` has the queue try every waiter again."""
        self._context = context
        self._leader = leader
        self._applier = applier
        self._config = config
        self._wake = wake
        self._under_way: list[Occurrence] = []
        """As it last saw them."""
        self._looked_at = context.world.wall_time()
        self._check_all = False
        self._hosts: dict[str, None] = {}
        """Those that were edited, and may have come under a window."""
        self._unchecked: dict[str, None] = {}
        """The requests that may have to leave."""
        self._news = asyncio.Event()
        leader.requests.observers.append(self._observe)
        leader.entry_observers.append(self._note)
        leader.on_reopen.append(self._reopen)

    async def run(self) -> None:
        while True:
            self._news.clear()
            try:
                pause = await self._round()
            except Fault:
                pause = _RETRY_SECONDS
            await wait_at_most(self._news, max(min(pause, _CHECK_SECONDS), _SHORTEST_PAUSE_SECONDS))

    async def _round(self) -> float:
        """Returns how long it may rest."""
        context, owned = self._context, self._context.shard.slice
        before, self._looked_at = self._looked_at, context.world.wall_time()
        calendar = calendar_in(owned.config, self._looked_at) if context.coordinates else None
        under_way = calendar.under_way if calendar else []
        if under_way != self._under_way:
            self._under_way, self._check_all = under_way, True
            self._wake()
        elif calendar and calendar.occurrences != calendar.at(before).occurrences:
            self._wake()  # A whole window has passed since the last look, and it kept work away before it began.
        if not under_way or owned.rules.lowest_preemptible is None:
            self._hosts, self._unchecked = {}, {}
        elif self._check_all or self._hosts or self._unchecked:
            return 0.0 if await self._evict() else _RETRY_SECONDS
        if calendar is None:
            return math.inf
        # Time that the clock has skipped does not count: it may be set right again, and the window is then to come.
        kept_since = context.clock.ago(KEPT_SECONDS)
        if ended := [name for name, each in calendar.windows.items() if not each.span_at(kept_since)]:
            await self._config.change([ConfigChange(WINDOW, name, None) for name in ended], decided_on=owned.config)
        return calendar.next_change - context.world.wall_time()

    async def _evict(self) -> bool:
        """Check some requests, and say whether all that had to leave did."""
        context, requests, plans = self._context, self._leader.requests, []
        async with self._leader.snapshot() as snapshot:
            table, config = snapshot.table, context.shard.slice.rules.config
            if table.calendar is None:
                return True
            for each in self._under_way if self._check_all else ():
                self._hosts |= dict.fromkeys(hosts_in(table, each.window))
            self._unchecked |= {key: None for name in self._hosts for key in requests.keys_on(name)}
            self._check_all, self._hosts = False, {}
            for key in list(islice(self._unchecked, _REQUESTS_PER_ROUND)):
                del self._unchecked[key]
                with context.controllers.isolating("calendar", key):
                    if change := self._eviction(key, table.calendar, table):
                        plans.append(Plan((change,), config))
        # They stay unchecked until the request cache shows that they have gone.
        self._unchecked |= {plan.changes[0].key: None for plan in plans}
        return not any(await self._applier.apply_all(context.membership.ring, plans))

    def _eviction(self, key: str, calendar: Calendar, table: HostTable) -> Change | None:
        cached = self._leader.requests.get(key)
        if cached is None or (window := evicting_window(cached.record, calendar, table)) is None:
            return None
        record, cause = cached.record, f"the reservation {window.name} took its host"
        evicted = record.evicted(cause, calendar.now, self._context.clock.elapsed(record.submitted_at))
        return Change(key, cached.claim, record, evicted)

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        """Work that is adopted, or that was committed just as a window began, arrives after the first check."""
        if self._under_way and new and new.spec.preemptible and new.grants and not (old and old.grants == new.grants):
            self._unchecked[key] = None

    def _note(self, entry: Entry) -> None:
        if self._under_way:
            self._hosts |= dict.fromkeys(entry.hosts)
        if entry.config:
            self._news.set()

    def _reopen(self) -> None:
        self._check_all = True
