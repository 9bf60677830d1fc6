"""On the coordinator: bring a restored ledger up to date with what workers ran since its backup.

Quotas, policies and reservations are not asked: they decide what may start, and this has started.
"""

import contextlib
from collections.abc import Sequence
from functools import partial

from msgspec import structs

from coordinator.backup.identity import Identities
from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.jobs import calls
from coordinator.jobs.calls import Recalled, Recovered, Report
from coordinator.jobs.progress import job_key, seats_of, with_reports
from coordinator.jobs.receipts import earlier_placement
from coordinator.office.service import Office
from coordinator.queue.signals import nudge
from ring.hashring import Ring
from scheduler.draft import Draft
from scheduler.errors import Conflicted, NoFit
from scheduler.jobs import FAILED, RUNNING, STOPPED
from scheduler.plan.plan import Change, Plan
from scheduler.records import Identity, live_request
from scheduler.requests import EXPIRED, RequestRecord

_WRITE_SECONDS = 60.0
"""The longest that a placement is taken to need from its stamp to the store."""
_STOPPED = "it was stopped between the backup and the restore"


def basis(
    stored: RequestRecord | None, placement: RequestRecord, report: Report, identity: Identity
) -> RequestRecord | None:
    """The record that the job belongs in: the stored one, or its receipt's. None if the ledger knows better."""
    since_backup = placement.started_at > identity.saved_at - _WRITE_SECONDS
    if stored is None:
        return placement if since_backup else None
    if stored.uid != placement.uid:  # The id was used again, and the later holder wins.
        return placement if stored.submitted_at < min(placement.submitted_at, identity.restored_at) else None
    if stored.started_at == placement.started_at and (stored.grants or stored.jobs):
        return _amended(stored, placement, report, identity)
    if stored.started_at > identity.restored_at:  # The queue has placed it again.
        return placement if since_backup and not stored.jobs else None
    return placement if since_backup and stored.started_at <= placement.started_at else None


def _amended(
    stored: RequestRecord, placement: RequestRecord, report: Report, identity: Identity
) -> RequestRecord | None:
    """The ledger has this placement, but the job may have moved or been resized since the backup."""
    unfinished = {seat.key for seat in seats_of(stored)}
    claimed = {job_key(stored, each.member, each.index, each.host) for each in stored.jobs}
    sizes = [[member.resources for member in record.spec.members] for record in (stored, placement)]
    resized = report.state == RUNNING and report.job in unfinished and sizes[0] != sizes[1]
    if report.job in unfinished | claimed and not resized:
        return stored
    hosts = {(seat.member, seat.index): seat.host for seat in seats_of(placement)}
    left = [each for each in stored.jobs if hosts.get((each.member, each.index)) != each.host]
    if any(each.started_at > identity.restored_at and each.detail != _STOPPED for each in left):
        return None  # It has begun elsewhere since the restore.
    return structs.replace(placement, jobs=tuple(each for each in stored.jobs if each not in left))


class Recovery:
    def __init__(self, context: Context, office: Office, applier: Applier, identities: Identities) -> None:
        self._context, self._office, self._applier, self._identities = context, office, applier, identities
        self._incarnation = ""
        self._ends: dict[str, dict[str, Report]] = {}
        """By uid and job. A request may fit only once the ends on several of its hosts are known."""
        context.link.serve(calls.RECOVER, self._recover)

    async def _recover(self, recalled: Recalled) -> Recovered:
        identity = await self._identities.read()
        placement = earlier_placement(recalled.receipt, recalled.host, identity)
        if placement is None or all(seat.key != recalled.job for seat in seats_of(placement, recalled.host)):
            return Recovered(booked=False)
        if identity.incarnation != self._incarnation:
            self._incarnation, self._ends = identity.incarnation, {}
        state, detail = (FAILED, _STOPPED) if recalled.state == STOPPED else (recalled.state, recalled.detail)
        key = placement.spec.key
        report = Report(recalled.host, key, recalled.job, recalled.attempt, state, recalled.exit_status, detail)
        if state != RUNNING and placement.spec.instances > 1:
            self._ends.setdefault(placement.uid, {})[report.job] = report
        while True:
            with contextlib.suppress(Conflicted):
                return await self._enter(placement, report, identity)

    async def _enter(self, placement: RequestRecord, report: Report, identity: Identity) -> Recovered:
        node, claim = await self._context.look_up(report.request)
        stored, now = live_request(node), self._context.world.wall_time()
        released = node is not None and stored is None
        record = None if released else basis(stored, placement, report, identity)
        # Work that was stopped has nothing to bring back; it must only not start again.
        if record is None or (report.detail == _STOPPED and record is not stored):
            return Recovered(booked=False)
        ring = self._context.membership.ring
        if stored and stored.uid != record.uid and stored.debits:
            ended = stored.ended(EXPIRED, "its id was used again", now)
            await self._applier.apply(ring, Plan((Change(report.request, claim, stored, ended),)))
            raise Conflicted("the id is free now")
        new, _ = with_reports(record, [*self._ends.get(record.uid, {}).values(), report], now)
        if new != stored:
            await self._context.shard.submit(partial(_expect, new), None)
            if reason := await self._write(ring, Change(report.request, claim, stored, new), identity):
                return Recovered(booked=False, reason=reason)
        return Recovered(booked=True)

    async def _write(self, ring: Ring, change: Change, identity: Identity) -> str:
        """Returns why it does not fit. Jobs that got its room after the restore, and have yet to begin, give way."""
        evictions: list[Change] = []
        candidates = None
        while True:
            try:
                await self._applier.apply(ring, Plan([*evictions, change], adopts=True))
            except NoFit as error:
                if candidates is None:
                    candidates = list(await self._evictions(change, identity))
                if not candidates:
                    return error.detail
                evictions.append(candidates.pop())
            else:
                if change.old:
                    nudge(self._context, change.old.hosts)
                return ""

    async def _evictions(self, change: Change, identity: Identity) -> Sequence[Change]:
        """The lowest priority comes last."""
        assert change.new
        await self._office.catch_up()
        now, cause = self._context.world.wall_time(), "its room belongs to a job that began before the restore"
        neighbours = {
            record.spec.key: (record, claim)
            for host in change.new.hosts
            for record, claim in self._office.roster.on_host(host)
            if record.spec.executes and not record.jobs and record.started_at > identity.restored_at
        }
        neighbours.pop(change.key, None)
        ordered = sorted(neighbours.values(), key=lambda filed: -filed[0].spec.priority)
        age = self._context.clock.elapsed
        return [
            Change(record.spec.key, claim, record, record.evicted(cause, now, age(record.submitted_at)))
            for record, claim in ordered
        ]


def _expect(record: RequestRecord, draft: Draft) -> None:
    if not draft.rules.expects(record.spec):
        draft.change_rules(draft.rules.expecting(record.spec))
