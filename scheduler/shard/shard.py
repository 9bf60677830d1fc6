"""Group commit: one transaction in flight per replica, carrying every job that arrived meanwhile.

Jobs are decided only between transactions, against committed state and the jobs before them. Their results, refusals
too, are given out only once that transaction has passed the epoch, the fence and the rules. So a replica that has
lost its place can neither write nor refuse.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from ring.errors import Fault, RingMoved, Unavailable, Unreachable
from ring.membership import Membership
from ring.meter import Meter
from ring.store import ANY_VERSION, Check, Committed, Conflict, Create, Node, Op, Store, TransactionTooLarge
from ring.tasks import settle, wait_at_most
from ring.writer import Writer
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Conflicted, NeedsCoordinator, NoFit, TooLarge
from scheduler.model.records import RULES, journal_entry
from scheduler.shard.draft import Draft, Postponed
from scheduler.shard.holds import Blocked
from scheduler.shard.rows import Row, StaleRow
from scheduler.shard.slice import Settlement, Slice

log = logging.getLogger(__name__)

T = TypeVar("T")

_JOBS_PER_TRANSACTION = 2_000
_ROUNDS_PER_JOB = 100
_RETRY_SECONDS = 0.1


@dataclass(slots=True)
class _Job:
    decide: Callable[[Draft], Any]
    future: asyncio.Future[Any]
    epoch: int | None
    fenced: bool
    result: Any = None
    ops: range = range(0)
    rounds: int = 0


class Shard:
    """One replica's commit loop: it decides queued jobs on its slice, and writes them in one transaction."""

    def __init__(self, store: Store, membership: Membership, meter: Meter, wall_time: Callable[[], float]) -> None:
        self._wall_time = wall_time
        self._meter = meter
        self.slice = Slice(store, membership.name, self._unpark)
        self.history_clock: Callable[[], float] | None = None
        """Set if this replica keeps history."""
        self._store = store
        self._membership = membership
        self._writer: Writer | None = None
        self._queue: deque[_Job] = deque()
        self._parked: list[_Job] = []
        self._work = asyncio.Event()

    @property
    def ready(self) -> bool:
        """In the current ring, with its slice loaded."""
        return self._membership.joined and self.slice.ring is self._membership.ring

    def wake(self) -> None:
        self._work.set()

    def submit(self, decide: Callable[[Draft], T], epoch: int | None, *, fenced: bool = True) -> asyncio.Future[T]:
        """Run `decide` on the next draft, and again if that draft is lost through no fault of its own.

        A job for another `epoch` fails with `RingMoved`. One that is not `fenced` causes no transaction by itself.
        """
        if not self._membership.joined:
            raise self._not_joined()
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._queue.append(_Job(decide, future, epoch, fenced))
        self._work.set()
        return future

    async def barrier(self) -> None:
        """Afterwards, this replica's reads see every write that was acknowledged before the call."""
        await self.submit(lambda _draft: None, None)

    def settle(self, settlement: Settlement) -> None:
        self.slice.settlements.append(settlement)
        self._work.set()

    async def run(self) -> None:
        while True:
            await self._work.wait()
            self._work.clear()
            try:
                await self._commit_next(await self._catch_up())
            except Unavailable as error:
                self._unpark()
                refusal = error if isinstance(error, Unreachable) else Unreachable(error.detail)
                while self._queue:
                    settle(self._queue.popleft().future, refusal)
                self._work.clear()
                await wait_at_most(self._work, _RETRY_SECONDS)
                self._work.set()

    async def _catch_up(self) -> Writer:
        seat = self._membership.seat
        if seat is None or not self._membership.joined:
            raise self._not_joined()
        if self._writer is None or self._writer.seat != seat:
            self._writer, self.slice.ring = Writer(self._store, self._membership, seat), None
        await self._writer.resolve()
        if self.slice.ring is not self._membership.ring:
            await self.slice.adopt(self._membership.ring)
        await self.slice.refresh()
        return self._writer

    async def _commit_next(self, writer: Writer) -> None:
        ring, rules_version = self.slice.ring, self.slice.rules_version
        assert ring is not None and rules_version is not None
        self.slice.table.calendar = calendar_in(self.slice.config, self._wall_time())
        draft = Draft(self.slice.table, self.slice.holds, self.slice.rules, self.slice.config)
        if self.history_clock:
            draft.history_time = self.history_clock()
        jobs = self._decide(draft, ring.epoch)
        merged = draft.merged_ops()
        ops = [*draft.ops, *(op for _, op in merged)]
        outcome: Committed | Conflict | None = Committed()
        try:
            if ops or any(job.fenced for job in jobs):
                entry = journal_entry(draft.entry, ops)
                began = self._meter.clock()
                outcome = await writer.commit(ring.epoch, [Check(RULES, rules_version), *ops], entry)
                self._meter.time("commit", self._meter.clock() - began)
        except TransactionTooLarge as error:
            # Only a job that travels alone can be this large.
            self._abandon(draft, jobs, [job for job in jobs if job.ops], TooLarge(f"{error}; split the request"))
        except RingMoved:
            self._abandon(draft, jobs)
            await self._membership.changed.wait(_RETRY_SECONDS)
        except Unavailable as error:
            self._mark_stale([*draft.before, *draft.rows])
            self._abandon(draft, jobs, jobs, error)
            raise
        else:
            if isinstance(outcome, Committed):
                draft.committed()
                if draft.changes_rules:
                    self.slice.rules_version = None
                    self._work.set()
                for job in jobs:
                    settle(job.future, job.result)
            elif outcome is None:
                self._abandon(draft, jobs)
            elif outcome.index == 0:
                self.slice.rules_version = None
                self._abandon(draft, jobs)
            else:
                await self._blame(draft, jobs, ops, [subject for subject, _ in merged], outcome.index - 1)

    def _decide(self, draft: Draft, epoch: int) -> list[_Job]:
        jobs: list[_Job] = []
        postponed: list[_Job] = []
        while self._queue and not draft.full and len(jobs) < _JOBS_PER_TRANSACTION:
            job = self._queue.popleft()
            if job.future.done():
                continue
            if job.epoch is not None and job.epoch != epoch:
                settle(job.future, RingMoved(f"ring {job.epoch} is no longer current"))
                continue
            first_op = len(draft.ops)
            try:
                job.result = job.decide(draft)
            except Postponed:
                postponed.append(job)
            except Blocked:
                self._parked.append(job)
            except (
                NoFit,
                NeedsCoordinator,
                StaleRow,
            ) as kick:  # It decides nothing, so it need not wait for the fence.
                settle(job.future, kick)
            except Exception as error:
                if not isinstance(error, Fault):
                    log.exception("a job failed")
                job.result, job.ops = error, range(0)
                jobs.append(job)
            else:
                job.ops = range(first_op, len(draft.ops))
                jobs.append(job)
        self._requeue(postponed)
        return jobs

    async def _blame(
        self, draft: Draft, jobs: list[_Job], ops: list[Op], merged: list[str | Row[Any]], first: int
    ) -> None:
        """The store names only the first stale operation. Find them all, and fail only the jobs that they belong to."""
        self._meter.count("conflict")
        try:
            nodes = await self._store.read([op.path for op in ops])
            stale = {first} | {index for index, node in enumerate(nodes) if _is_stale(ops[index], node)}
        except Unavailable:
            stale = {first}
        self._mark_stale(subject for index, subject in enumerate(merged, len(draft.ops)) if index in stale)
        for job in jobs:
            if paths := [ops[index].path for index in job.ops if index in stale]:
                settle(job.future, Conflicted("a record changed since it was read", path=paths[0]))
        self._abandon(draft, jobs)

    def _mark_stale(self, subjects: Iterable[str | Row[Any]]) -> None:
        for subject in subjects:
            if isinstance(subject, str):
                self.slice.stale.add(subject)
            else:
                subject.stale = True

    def _abandon(
        self, draft: Draft, jobs: list[_Job], failed: Iterable[_Job] = (), error: Exception | None = None
    ) -> None:
        draft.roll_back()
        for job in failed:
            settle(job.future, error)
        for job in jobs:
            job.rounds += 1
            if job.rounds > _ROUNDS_PER_JOB:
                settle(job.future, Unreachable("the store kept refusing this replica's transactions"))
        self._requeue(jobs)
        self._work.set()

    def _requeue(self, jobs: list[_Job]) -> None:
        self._queue.extendleft(reversed(jobs))
        if self._queue:
            self._work.set()

    def _unpark(self) -> None:
        parked, self._parked = self._parked, []
        self._requeue(parked)

    def _not_joined(self) -> Unreachable:
        cause = "has no connection to the store" if self._store.session is None else "is joining the ring"
        return Unreachable(f"replica {self._membership.name} {cause}")


def _is_stale(op: Op, node: Node | None) -> bool:
    if isinstance(op, Create):
        return node is not None
    return node is None or op.version not in (node.version, ANY_VERSION)
