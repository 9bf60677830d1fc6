"""Job progress: which instances of a request are to run, and how workers' reports change its record. No I/O."""

import hashlib
from collections.abc import Iterator, Sequence

from msgspec import structs

from coordinator.job_calls import JobInstance, JobReport
from ring.errors import Fault
from scheduler.model.errors import Changed, NotFound
from scheduler.model.jobs import (
    DETAIL_BYTES,
    FAILED,
    HOST_FAULT,
    RUNNING,
    STOPPED,
    SUCCEEDED,
    JobStatus,
    Restart,
    run_terms,
)
from scheduler.model.requests import PLACED, RequestRecord
from scheduler.model.restarts import gang_restarted, gang_stopped, restart_of, with_restarts


def job_key(record: RequestRecord, member: int, index: int, host: str) -> str:
    return _key(record, member, index, host, restart_of(record, member, index).starts)


def _key(record: RequestRecord, member: int, index: int, host: str, starts: int) -> str:
    """A global unit's instances change their numbers as hosts leave, so there the host alone tells them apart."""
    number = 0 if record.spec.unit else index
    name = f"{record.uid} {record.started_at!r} {member} {number} {host}"
    return hashlib.sha256((f"{name} {starts}" if starts else name).encode()).hexdigest()[:32]


def hosts_by_index(record: RequestRecord, member: int) -> list[str]:
    return [grant.host for grant in record.grants if grant.member == member for _ in range(grant.count)]


def job_instances(record: RequestRecord, host: str | None = None) -> Iterator[JobInstance]:
    """The instances that execute and have yet to finish."""
    statuses = {(each.member, each.index): each for each in record.jobs}
    restarts = {(each.member, each.index): each for each in record.restarts}
    gangs = {member for member, _ in restarts if run_terms(record.spec.members[member].run).gang}
    counted = [0] * len(record.spec.members)
    for grant in record.grants:
        member, first = grant.member, counted[grant.member]
        counted[member] += grant.count
        if host not in (None, grant.host) or not record.spec.members[member].run:
            continue
        for number, index in enumerate(range(first, first + grant.count)):
            status = statuses.get((member, index))
            if status is None or status.state == RUNNING:
                restart = restarts.get((member, 0 if member in gangs else index)) or Restart(member, index)
                yield JobInstance(
                    _key(record, member, index, grant.host, restart.starts),
                    member,
                    index,
                    grant.host,
                    grant.devices[number] if grant.devices else (),
                    grant.cells[number] if grant.cells else (),
                    status.attempt if status and status.host == grant.host else "",
                    restart.retries,
                )


def displaced(record: RequestRecord) -> list[JobInstance]:
    """The instances that have yet to begin, on a host that was found broken. They wait for another."""
    hosts = dict(record.broken_hosts)
    return [each for each in job_instances(record) if each.host in hosts and not each.attempt] if hosts else []


def with_reports(
    record: RequestRecord, reports: Sequence[JobReport], now: float
) -> tuple[RequestRecord, list[JobStatus | Fault]]:
    """Also each report's status, or why it was refused. A report that is repeated changes nothing."""
    statuses = {job_key(record, each.member, each.index, each.host): each for each in record.jobs}
    instances = {instance.key: instance for instance in job_instances(record)}
    outcomes: list[JobStatus | Fault] = []
    failures: list[tuple[JobStatus, JobReport]] = []
    for report in reports:
        before = statuses.get(report.job)
        outcome = _judged(report, instances.get(report.job), before, now)
        if isinstance(outcome, JobStatus) and outcome is not before:
            if outcome.state != RUNNING and run_terms(record.spec.members[outcome.member].run).gang:
                outcome = structs.replace(outcome, keeps_room=True)
            if outcome.state == FAILED:
                failures.append((outcome, report))
            statuses.pop(report.job, None)
            statuses[report.job] = outcome  # Last, so that it replaces one from before a move.
        outcomes.append(outcome)
    by_instance = {(each.member, each.index): each for each in statuses.values()}
    record = structs.replace(record, jobs=tuple(by_instance[at] for at in sorted(by_instance)))
    if failures:
        record = _after_failures(record, failures)
    if any(each.stopping for each in record.restarts):
        ended = {(each.host, each.attempt) for each in reports if each.state != RUNNING}
        left = (structs.replace(r, stopping=tuple(s for s in r.stopping if s not in ended)) for r in record.restarts)
        record = with_restarts(record, left)
    return settled(record, now), outcomes


def _judged(report: JobReport, instance: JobInstance | None, status: JobStatus | None, now: float) -> JobStatus | Fault:
    if status and status.state != RUNNING and (status.host, status.attempt) == (report.host, report.attempt):
        return status if report.state != RUNNING else Changed("the job has ended")
    if instance is None or instance.host != report.host:
        return NotFound(f"the host {report.host} has no such job")
    if status and status.attempt != report.attempt:
        return Changed("the job was claimed under another attempt")
    if report.state == STOPPED:
        return Changed("the job is still to run")
    status = status or JobStatus(instance.member, instance.index, instance.host, report.attempt, now)
    if report.state == RUNNING:
        return status
    state, detail = FAILED if report.state == HOST_FAULT else report.state, _short(report.detail)
    return structs.replace(status, state=state, ended_at=now, exit_status=report.exit_status, detail=detail)


def _short(detail: str) -> str:
    return detail.encode()[:DETAIL_BYTES].decode(errors="ignore")


def _after_failures(record: RequestRecord, failures: Sequence[tuple[JobStatus, JobReport]]) -> RequestRecord:
    """Start again what may. A fault of the host spends no retry."""
    restarts: dict[tuple[int, int], Restart] = {}
    gangs: set[int] = set()
    broken = dict(record.broken_hosts)
    for status, report in sorted(failures, key=lambda each: each[1].state != HOST_FAULT):
        member, index = status.member, status.index
        terms, before = run_terms(record.spec.members[member].run), restart_of(record, member, index)
        is_free = report.state == HOST_FAULT and not (record.spec.unit and record.spec.unit.everywhere)
        again = is_free or (before.retries < terms.retries and not report.final)
        if is_free:
            broken[status.host] = status.detail
        if not terms.gang and again:
            restarts[member, index] = Restart(member, index, before.starts + 1, before.retries + (not is_free))
        elif terms.gang and member not in gangs:
            gangs.add(member)
            if again:
                record = gang_restarted(record, member, spends_retry=not is_free)
            else:
                record = gang_stopped(record, member, hosts_by_index(record, member), f"rank {index} failed")
    jobs = tuple(each for each in record.jobs if (each.member, each.index) not in restarts)
    return with_restarts(structs.replace(record, jobs=jobs, broken_hosts=tuple(broken.items())), restarts.values())


def settled(record: RequestRecord, now: float) -> RequestRecord:
    """A gang frees its room once no rank runs. The request ends with its last job, unless it is a global unit."""
    if record.state != PLACED:
        return record
    spec = record.spec
    if over := ended_gangs(record):
        jobs = (
            structs.replace(each, keeps_room=False, ended_at=each.ended_at or now) if each.member in over else each
            for each in record.jobs
        )
        record = structs.replace(record, jobs=tuple(jobs))
    finished = record.finished
    if len(finished) < sum(each.count for each in spec.members if each.run) or (spec.unit and spec.unit.everywhere):
        return structs.replace(record, moves=tuple(m for m in record.moves if (m.member, m.index) not in finished))
    failures = [status for status in record.jobs if status.state == FAILED]
    if not failures:
        return record.ended(SUCCEEDED, "", now)
    cause = failures[0].detail or f"exit status {failures[0].exit_status}"
    if len(record.jobs) > 1:
        first = f"{spec.members[failures[0].member].name}[{failures[0].index}]"
        cause = f"{len(failures)} of {len(record.jobs)} jobs failed; {first}: {cause}"
    return record.ended(FAILED, cause, now)


def ended_gangs(record: RequestRecord) -> set[int]:
    """The members that are gangs with no rank left to run, and still hold their room."""
    return {
        member
        for member in {each.member for each in record.jobs if each.keeps_room}
        if sum(each.member == member and each.state != RUNNING for each in record.jobs)
        >= record.spec.members[member].count
    }
