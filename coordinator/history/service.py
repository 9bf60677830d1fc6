"""The history service: the coordinator copies the journal's transitions into the database, and any replica reads it.

Nothing that places work waits for it. The journal is its only buffer, so a takeover loses nothing.
"""

import asyncio
import contextlib
import logging
import math
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, structs

from coordinator.backup.kinds import REQUESTS
from coordinator.backup.walking import walk
from coordinator.context import Context
from coordinator.history.messages import Batch, DatabaseFailed, Gap, HeldTotals, Progress, Query, TimelinePage
from coordinator.history.timeline import MICROSECONDS, microseconds
from coordinator.identity import Identities
from coordinator.queue.planner import QueuePlanner
from coordinator.queue.waiters import EquivalenceClass
from ring import codec, journal
from ring.errors import Fault, Unavailable
from ring.journal import Position
from scheduler.model.errors import Unreadable
from scheduler.model.records import Entry, Identity, live_request
from scheduler.model.requests import RequestRecord
from scheduler.plan.transitions import ReasonChange, Transition, stored_code, transition, with_whole_hosts
from scheduler.shard import decisions
from scheduler.shard.slice import read_hosts

if TYPE_CHECKING:  # SQLAlchemy is loaded only by a replica that keeps history.
    from coordinator.history.database import HistoryDatabase

log = logging.getLogger(__name__)

T = TypeVar("T")

BRIDGED_SECONDS = 86_400.0
"""How long the journal is kept for a database that is away, within the garbage collector's limit on entries."""

_PAUSE_SECONDS = 1.0
_CHANGES_PER_BATCH = 5_000
_UIDS_PER_CHANGE = 5_000
_COMPARE_EVERY_SECONDS = 30.0
_PRUNE_EVERY_SECONDS = 60.0
_READ_SECONDS = 30.0
_READERS = 4

_WAS_OFF = "requests were written without history, by a restore or by a replica that lacks --history"
_NOT_YET_ON = "history was not yet turned on"
_TRIMMED = "the journal was trimmed before it could be recorded"
_OTHER_STORE = "the ledger was restored or replaced"
_SEE_DOCTOR = "the history's database does not answer; `ringyard doctor` says why"

_Changes = list[Transition | ReasonChange]
_CHANGE: Any = Transition | ReasonChange


def in_thread(work: Callable[[], T]) -> Awaitable[T]:
    """In a daemon thread. An executor's would keep the process from ending while a database hangs."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="history", daemon=True).start()
    return asyncio.wrap_future(future)


@dataclass(frozen=True)
class HistorySettings:
    database: "HistoryDatabase"
    retention_seconds: float = math.inf
    bridged_seconds: float = BRIDGED_SECONDS
    offload: Callable[[Callable[[], Any]], Awaitable[Any]] = in_thread
    """Runs a call to the database away from the event loop."""


class HistoryStatus(Struct, frozen=True):
    """How recording fares. Only the coordinator's has figures."""

    lag_seconds: float = 0.0
    error: str = ""
    last_gap_at: float = 0.0
    """When this replica last found one."""


class History:
    def __init__(
        self,
        context: Context,
        settings: HistorySettings,
        identities: Identities,
        planner: QueuePlanner,
    ) -> None:
        self._context = context
        self._settings = settings
        self._database = settings.database
        self._identities = identities
        self._planner = planner
        self._readers = asyncio.Semaphore(_READERS)
        self._recorded: Progress | None = None
        """The last that this replica wrote, in its present term as coordinator."""
        self._leading_since: float | None = None
        self._error = ""
        self._last_gap_at = 0.0
        self._compare_at = self._prune_at = -math.inf
        context.shard.history_clock = context.world.wall_time

    @property
    def status(self) -> HistoryStatus:
        if self._leading_since is None or not self._context.coordinates:
            return HistoryStatus()
        since = self._recorded.recorded_until / MICROSECONDS if self._recorded else self._leading_since
        return HistoryStatus(self._context.clock.elapsed(since), self._error, self._last_gap_at)

    def needed_from(self) -> Position | None:
        """The first entry of the journal that has to be kept; None once an outage has lasted too long."""
        if self.status.lag_seconds > self._settings.bridged_seconds:
            return None
        return self._recorded.position if self._recorded else Position()

    async def page(self, query: Query, after: tuple[int, str] | None, limit: int) -> TimelinePage:
        page: TimelinePage = await self._read(partial(self._database.page, query, after, limit))
        return page

    async def accounts(self, query: Query) -> HeldTotals:
        accounts: HeldTotals = await self._read(partial(self._database.accounts, query))
        return accounts

    async def record(self) -> None:
        """The controller that fills the database."""
        context, behind = self._context, False
        while True:
            await asyncio.sleep(0 if behind else _PAUSE_SECONDS)
            behind = False
            if not context.coordinates:
                self._recorded, self._leading_since, self._error = None, None, ""
                continue
            self._leading_since = self._leading_since or context.world.wall_time()
            try:
                behind = await self._record_next() | await self._prune()
                self._error = ""
            except DatabaseFailed as failure:
                if failure.detail != self._error:
                    log.warning("%s: cannot write the history's database: %s", context.name, failure.detail)
                self._error = failure.detail
            except Fault as fault:
                log.info("%s: history put off: %s", context.name, fault.detail)

    async def note_reasons(self) -> None:
        """The controller that journals why requests wait, whenever that is no longer what their records say."""
        noted: dict[str, tuple[RequestRecord, str]] = {}
        while True:
            await asyncio.sleep(_PAUSE_SECONDS)
            if not self._context.coordinates:
                noted = {}
                continue
            current, by_code = _changed_reasons(self._planner.room.equivalence_classes.values(), noted)
            now = self._context.world.wall_time()
            with contextlib.suppress(Fault):
                for code, uids in by_code.items():
                    for at in range(0, len(uids), _UIDS_PER_CHANGE):
                        entry = Entry(history=[codec.encode(ReasonChange(uids[at : at + _UIDS_PER_CHANGE], code, now))])
                        await self._context.shard.submit(partial(decisions.write, ops=[], entry=entry), None)
                noted = current

    async def _record_next(self) -> bool:
        """Record one batch. Returns whether more is waiting."""
        context = self._context
        progress = await self._resume(await self._settings.offload(self._database.progress))
        # The ledger is compared only from the journal's end, since all that follows must go into the same batch.
        compares = bool(progress.gap) and progress == self._recorded and context.world.now() >= self._compare_at
        compares = compares and self.status.lag_seconds < _COMPARE_EVERY_SECONDS
        stored = await self._stored_requests() if compares else None
        now = microseconds(context.world.wall_time())
        await context.store.sync()
        changes, position, missed = await self._read_journal(progress.position, to_the_end=compares)
        behind = not compares and len(changes) >= _CHANGES_PER_BATCH
        gap = progress.gap or (Gap(progress.recorded_until, None, missed) if missed else None)
        still_open = gap
        if gap:
            self._last_gap_at = context.world.wall_time()
        if gap and compares:
            gap, still_open = structs.replace(gap, until=now), Gap(now, None, missed) if missed else None
            self._compare_at = context.world.now() + (_COMPARE_EVERY_SECONDS if missed else 0)
        until = max(microseconds(changes[-1].at), progress.recorded_until) if behind else now
        following = Progress(progress.ledger, progress.origin, position, until, still_open, progress.serial + 1)
        if await self._settings.offload(partial(self._database.record, Batch(following, changes, gap, stored))):
            self._recorded = following
        return behind

    async def _resume(self, progress: Progress | None) -> Progress:
        """Where to go on. It starts again if the database has followed another journal, or none."""
        store, identity, origin = self._context.store, await self._identity(), self._origin
        if progress is None:
            oldest = await journal.oldest(store)
            gap = Gap(origin, None, _NOT_YET_ON) if oldest > Position() else None
            return Progress(identity.id, origin, oldest, origin, gap)
        self._require_own(progress, identity)
        if self._recorded is None:
            await store.sync()
        # A store that was put back from a copy of its files has the same origin, and a shorter journal.
        if progress.origin == origin and (self._recorded or progress.position <= await journal.head(store)):
            return structs.replace(progress, ledger=identity.id)
        gap = progress.gap or Gap(progress.recorded_until, None, _OTHER_STORE)
        return Progress(identity.id, origin, await journal.head(store), progress.recorded_until, gap, progress.serial)

    async def _read_journal(self, position: Position, *, to_the_end: bool) -> tuple[_Changes, Position, str]:
        """The changes from a position on, the position after them, and why some are missing, if they are."""
        store, changes, missed = self._context.store, _Changes(), ""
        while to_the_end or len(changes) < _CHANGES_PER_BATCH:
            try:
                page, position = await journal.read_entries(store, position)
            except journal.Trimmed:
                position, missed = await journal.oldest(store), _TRIMMED
                continue
            for _, data in page:
                entry = codec.decode(data, Entry)
                if not entry.history and (entry.placed or entry.released or entry.changed):
                    missed = missed or _WAS_OFF
                changes += [codec.decode(each, _CHANGE) for each in entry.history if each]
            # A short page may be the end of a segment and not of the journal.
            if not page or (len(page) < journal.PAGE and position.epoch >= self._context.membership.ring.epoch):
                break
        return (
            [await self._in_full(each) if isinstance(each, Transition) else each for each in changes],
            position,
            missed,
        )

    async def _in_full(self, change: Transition) -> Transition:
        if not change.alone:
            return change
        return with_whole_hosts(change, await read_hosts(self._context.store, list(change.alone)))

    async def _stored_requests(self) -> dict[str, Transition]:
        await self._identities.read()  # It waits for a restore that is under way.
        now, stored = self._context.world.wall_time(), {}
        async for nodes in walk(self._context.store, [REQUESTS]):
            for _, node in nodes:
                with contextlib.suppress(Unreadable, IndexError):  # The audit names a damaged record.
                    if record := live_request(node):
                        stored[record.uid] = await self._in_full(transition(None, record, now))
        return stored

    async def _prune(self) -> bool:
        """Returns whether more is waiting."""
        context, retention = self._context, self._settings.retention_seconds
        before = context.clock.ago(retention)  # A clock that jumps ahead must not wipe the history.
        if before <= 0 or context.world.now() < self._prune_at:
            return False
        more: bool = await self._settings.offload(partial(self._database.prune, microseconds(before)))
        if not more:
            self._prune_at = context.world.now() + min(_PRUNE_EVERY_SECONDS, retention)
        return more

    async def _read(self, work: Callable[[], TimelinePage | HeldTotals]) -> Any:
        """A call that is given up keeps its place until its thread ends, so a database that hangs gets few."""
        try:
            async with asyncio.timeout(_READ_SECONDS):
                await self._readers.acquire()
                call = asyncio.ensure_future(self._settings.offload(work))
                call.add_done_callback(self._read_ended)
                answer = await asyncio.shield(call)
            if progress := answer.coverage.progress:
                self._require_own(progress, await self._identity())
        except TimeoutError:
            raise Unavailable(_SEE_DOCTOR) from None
        except DatabaseFailed as failure:
            log.warning("%s: cannot read the history's database: %s", self._context.name, failure.detail)
            raise Unavailable(_SEE_DOCTOR) from None
        return answer

    def _read_ended(self, call: asyncio.Future[Any]) -> None:
        self._readers.release()
        if not call.cancelled():
            call.exception()  # Its caller may have left.

    async def _identity(self) -> Identity:
        return self._context.shard.slice.rules.identity or await self._identities.read()

    @property
    def _origin(self) -> int:
        return microseconds(self._context.clock.record.began_at)

    def _require_own(self, progress: Progress, identity: Identity) -> None:
        if progress.origin != self._origin and progress.ledger not in (identity.id, *identity.accepted):
            raise DatabaseFailed(
                f"it holds the history of the ledger {progress.ledger}, not of {identity.id}. Use another database, "
                f"restore a backup, or give up that ledger's work: ringyard accept-ledger {progress.ledger}"
            )


def _changed_reasons(
    classes: Iterable[EquivalenceClass], noted: dict[str, tuple[RequestRecord, str]]
) -> tuple[dict[str, tuple[RequestRecord, str]], dict[str, list[str]]]:
    """What to note from now on, by uid; and by code, the waiters whose reason the history may not know."""
    current, by_code = {}, dict[str, list[str]]()
    for waiter, code in _reasons(classes):
        last = noted.get(waiter.uid)
        if last and last[0] is waiter and last[1] == code:
            current[waiter.uid] = last
            continue
        current[waiter.uid] = waiter, code
        # An earlier coordinator may have journaled another reason than the record's.
        if last or not noted or code != stored_code(waiter):
            by_code.setdefault(code, []).append(waiter.uid)
    return current, by_code


def _reasons(classes: Iterable[EquivalenceClass]) -> Iterator[tuple[RequestRecord, str]]:
    for each in classes:
        if reason := each.pending_reason:
            for waiter in each.waiters:
                yield waiter, reason.code
