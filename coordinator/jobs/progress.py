"""Job progress: which instances of a request are to run, and how workers' reports change its record. No I/O."""

import hashlib
from collections.abc import Iterator, Sequence

from msgspec import structs

from coordinator.job_calls import JobInstance, JobReport
from ring.errors import Fault
from scheduler.model.errors import Changed, NotFound
from scheduler.model.jobs import DETAIL_BYTES, FAILED, RUNNING, SUCCEEDED, JobStatus
from scheduler.model.requests import PLACED, RequestRecord


def job_key(record: RequestRecord, member: int, index: int, host: str) -> str:
    """A global unit's instances change their numbers as hosts leave, so there the host alone tells them apart."""
    number = 0 if record.spec.unit else index
    return hashlib.sha256(f"{record.uid} {record.started_at!r} {member} {number} {host}".encode()).hexdigest()[:32]


def job_instances(record: RequestRecord, host: str | None = None) -> Iterator[JobInstance]:
    """The instances that execute and have yet to finish."""
    statuses = {(each.member, each.index): each for each in record.jobs}
    counted = [0] * len(record.spec.members)
    for grant in record.grants:
        first = counted[grant.member]
        counted[grant.member] += grant.count
        if host not in (None, grant.host) or not record.spec.members[grant.member].run:
            continue
        for number in range(grant.count):
            status = statuses.get((grant.member, first + number))
            if status is None or status.state == RUNNING:
                yield JobInstance(
                    job_key(record, grant.member, first + number, grant.host),
                    grant.member,
                    first + number,
                    grant.host,
                    grant.devices[number] if grant.devices else (),
                    grant.cells[number] if grant.cells else (),
                    status.attempt if status and status.host == grant.host else "",
                )


def with_reports(
    record: RequestRecord, reports: Sequence[JobReport], now: float
) -> tuple[RequestRecord, list[JobStatus | Fault]]:
    """Also each report's status, or why it was refused. A report that is repeated changes nothing."""
    statuses = {job_key(record, each.member, each.index, each.host): each for each in record.jobs}
    instances = {instance.key: instance for instance in job_instances(record)}
    outcomes: list[JobStatus | Fault] = []
    for report in reports:
        outcomes.append(outcome := _judged(report, instances.get(report.job), statuses.get(report.job), now))
        if isinstance(outcome, JobStatus):
            statuses.pop(report.job, None)
            statuses[report.job] = outcome  # Last, so that it replaces one from before a move.
    by_instance = {(each.member, each.index): each for each in statuses.values()}
    return _settled(structs.replace(record, jobs=tuple(by_instance[at] for at in sorted(by_instance))), now), outcomes


def _judged(report: JobReport, instance: JobInstance | None, status: JobStatus | None, now: float) -> JobStatus | Fault:
    if status and status.state != RUNNING and (status.host, status.attempt) == (report.host, report.attempt):
        return status if report.state != RUNNING else Changed("the job has ended")
    if instance is None or instance.host != report.host:
        return NotFound(f"the host {report.host} has no such job")
    if status and status.attempt != report.attempt:
        return Changed("the job was claimed under another attempt")
    status = status or JobStatus(instance.member, instance.index, instance.host, report.attempt, now)
    if report.state == RUNNING:
        return status
    detail = report.detail.encode()[:DETAIL_BYTES].decode(errors="ignore")
    return structs.replace(status, state=report.state, ended_at=now, exit_status=report.exit_status, detail=detail)


def _settled(record: RequestRecord, now: float) -> RequestRecord:
    """The request ends with its last job, unless it is a global unit, which waits for more hosts."""
    if record.state != PLACED:
        return record
    spec, finished = record.spec, record.finished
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
