"""Recovery of a restored ledger from the receipts that workers keep beside their jobs.

A receipt is a request's placement, encrypted under the ledger's key. A worker can neither read nor forge one, so a
host's token cannot book anything that the ledger did not give to that host.

Quotas, policies and reservations are not asked: they decide what may start, and this has started.

A restart of every replica counts as a restore, from a backup as old as the clock's last stored time.
"""

import contextlib
from collections.abc import Sequence
from functools import partial

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from msgspec import Struct, structs

from coordinator import job_calls
from coordinator.commit.applier import Applier
from coordinator.context import Context
from coordinator.identity import Identities
from coordinator.job_calls import JobReport, Recalled, Recovered
from coordinator.jobs.progress import job_instances, job_key, with_reports
from coordinator.leader.state import LeaderState
from coordinator.queue_signals import nudge
from ring import codec, journal
from ring.hashring import Ring
from scheduler.model.errors import Conflicted, NoFit
from scheduler.model.jobs import FAILED, RUNNING, STOPPED
from scheduler.model.records import Entry, Identity, Outage, live_request
from scheduler.model.requests import EXPIRED, RequestRecord
from scheduler.model.restarts import restart_of, with_restarts
from scheduler.plan.plan import Change, Plan
from scheduler.shard.draft import Draft

_WRITE_SECONDS = 60.0
"""The longest that a placement is taken to need from its stamp to the store."""
_STOPPED = "it was stopped between the backup and the restore"


class _Content(Struct, frozen=True):
    incarnation: str
    record: RequestRecord


def receipt_for(record: RequestRecord, host: str, identity: Identity) -> bytes:
    """The same for as long as the placement is, so that it gives a worker no news of other hosts' jobs."""
    restarts = tuple(structs.replace(each, stopping=()) for each in record.restarts)
    placement = structs.replace(record, jobs=(), moves=(), renewals=0, restarts=restarts, broken_hosts=())
    return AESSIV(identity.key).encrypt(codec.encode(_Content(identity.incarnation, placement)), [host.encode()])


def earlier_placement(receipt: bytes, host: str, identity: Identity) -> tuple[RequestRecord, Outage] | None:
    """With the outage that followed. None unless this ledger gave the receipt to this host before its last one."""
    try:
        content = codec.decode(AESSIV(identity.key).decrypt(receipt, [host.encode()]), _Content)
    except (InvalidTag, ValueError):
        return None
    outage = identity.outage_after(content.incarnation, content.record.started_at)
    return (content.record, outage) if outage and content.incarnation != identity.incarnation else None


def basis(
    stored: RequestRecord | None, placement: RequestRecord, report: JobReport, outage: Outage
) -> RequestRecord | None:
    """The record that the job belongs in: the stored one, or its receipt's. None if the ledger knows better."""
    since_backup = placement.started_at > outage.saved_at - _WRITE_SECONDS
    if stored is None:
        return placement if since_backup else None
    if stored.uid != placement.uid:  # The id was used again, and the later holder wins.
        return placement if stored.submitted_at < min(placement.submitted_at, outage.restored_at) else None
    if stored.started_at == placement.started_at and (stored.grants or stored.jobs):
        return _amended(stored, placement, report, outage)
    if stored.started_at > outage.restored_at:  # The queue has placed it again.
        return placement if since_backup and not stored.jobs else None
    return placement if since_backup and stored.started_at <= placement.started_at else None


def _amended(
    stored: RequestRecord, placement: RequestRecord, report: JobReport, outage: Outage
) -> RequestRecord | None:
    """The ledger has this placement, but the job may have moved, started again or been resized since the backup."""
    unfinished = {instance.key for instance in job_instances(stored)}
    claimed = {job_key(stored, each.member, each.index, each.host) for each in stored.jobs}
    sizes = [[member.resources for member in record.spec.members] for record in (stored, placement)]
    resized = report.state == RUNNING and report.job in unfinished and sizes[0] != sizes[1]
    if report.job in unfinished | claimed and not resized:
        return stored
    later = [each for each in stored.restarts if each.starts > restart_of(placement, each.member, each.index).starts]
    placement = with_restarts(placement, later)
    keys = {instance.key for instance in job_instances(placement)}
    if report.job not in keys:
        return None  # The ledger has a later start of it.
    left = [each for each in stored.jobs if job_key(stored, each.member, each.index, each.host) not in keys]
    if any(each.started_at > outage.restored_at and each.detail != _STOPPED for each in left):
        return None  # It has begun elsewhere since the restore.
    return structs.replace(placement, jobs=tuple(each for each in stored.jobs if each not in left))


class Recovery:
    """On the coordinator: brings a restored ledger up to date with what workers ran since its backup."""

    def __init__(self, context: Context, leader: LeaderState, applier: Applier, identities: Identities) -> None:
        self._context, self._leader, self._applier, self._identities = context, leader, applier, identities
        self._incarnation = ""
        self._ends: dict[str, dict[str, JobReport]] = {}
        """By uid and job. A request may fit only once the ends on several of its hosts are known."""
        context.link.serve(job_calls.RECOVER, self._recover)

    async def _recover(self, recalled: Recalled) -> Recovered:
        identity = await self._identities.read()
        if not (earlier := earlier_placement(recalled.receipt, recalled.host, identity)):
            return Recovered(booked=False)
        placement, outage = earlier
        if all(instance.key != recalled.job for instance in job_instances(placement, recalled.host)):
            return Recovered(booked=False)
        if identity.incarnation != self._incarnation:
            self._incarnation, self._ends = identity.incarnation, {}
        state, detail = (FAILED, _STOPPED) if recalled.state == STOPPED else (recalled.state, recalled.detail)
        key = placement.spec.key
        outcome = state, recalled.exit_status, detail
        report = JobReport(recalled.host, key, recalled.job, recalled.attempt, *outcome, final=detail == _STOPPED)
        if state != RUNNING and placement.spec.instances > 1:
            self._ends.setdefault(placement.uid, {})[report.job] = report
        while True:
            with contextlib.suppress(Conflicted):
                return await self._enter(placement, report, outage, identity.first_epoch)

    async def _enter(self, placement: RequestRecord, report: JobReport, outage: Outage, epoch: int) -> Recovered:
        node, claim = await self._context.look_up(report.request)
        stored, now = live_request(node), self._context.world.wall_time()
        released = node is not None and stored is None
        if released and report.state == RUNNING and placement.submitted_at > outage.saved_at - _WRITE_SECONDS:
            # In an older copy of the store, the tombstone may be that of the id's former holder.
            released = await _released_since(self._context, epoch, report.request)
        record = None if released else basis(stored, placement, report, outage)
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
            if reason := await self._write(ring, Change(report.request, claim, stored, new), outage):
                return Recovered(booked=False, reason=reason)
        return Recovered(booked=True)

    async def _write(self, ring: Ring, change: Change, outage: Outage) -> str:
        """Returns why it does not fit. Jobs that got its room after the restore, and have yet to begin, give way."""
        evictions: list[Change] = []
        candidates = None
        while True:
            try:
                await self._applier.apply(ring, Plan([*evictions, change], adopts=True))
            except NoFit as error:
                if candidates is None:
                    candidates = list(await self._evictions(change, outage))
                if not candidates:
                    return error.detail
                evictions.append(candidates.pop())
            else:
                if change.old:
                    nudge(self._context, change.old.hosts)
                return ""

    async def _evictions(self, change: Change, outage: Outage) -> Sequence[Change]:
        """The lowest priority comes last."""
        assert change.new
        await self._leader.catch_up()
        now, cause = self._context.world.wall_time(), "its room belongs to a job that began before the restore"
        neighbours = {
            record.spec.key: (record, claim)
            for host in change.new.hosts
            for record, claim in self._leader.requests.on_host(host)
            if record.spec.executes and not record.jobs and record.started_at > outage.restored_at
        }
        neighbours.pop(change.key, None)
        ordered = sorted(neighbours.values(), key=lambda cached: -cached[0].spec.priority)
        age = self._context.clock.elapsed
        return [
            Change(record.spec.key, claim, record, record.evicted(cause, now, age(record.submitted_at)))
            for record, claim in ordered
        ]


async def _released_since(context: Context, epoch: int, key: str) -> bool:
    """Whether the key's tombstone was written in this epoch or a later one."""
    position = journal.Position(epoch)
    while True:
        try:
            page, position = await journal.read_entries(context.store, position)
        except journal.Trimmed:  # Tombstones are deleted before their entries, so no older one is left.
            return True
        entries = [codec.decode(data, Entry) for _, data in page]
        if any(key in entry.released or key in entry.buried for entry in entries):
            return True
        if not page or (len(page) < journal.PAGE and position.epoch >= context.membership.ring.epoch):
            return False


def _expect(record: RequestRecord, draft: Draft) -> None:
    if not draft.rules.expects(record.spec):
        draft.change_rules(draft.rules.expecting(record.spec))
