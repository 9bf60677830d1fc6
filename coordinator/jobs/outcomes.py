"""Sentences for `explain`: how a request ended, and what keeps its jobs from running."""

from coordinator.jobs.progress import displaced
from scheduler.model.jobs import FAILED, RUNNING, SUCCEEDED, JobStatus, run_terms
from scheduler.model.requests import PLACED, RequestRecord
from scheduler.model.restarts import gang_has_begun, restart_of

_JOBS_SHOWN = 3


def outcome_of(record: RequestRecord) -> str:
    """One sentence on the request, and one on each of a few jobs: those that failed go first."""
    reason = record.pending_reason.detail if record.pending_reason else record.cause
    sentences = [f"{record.spec.id} is {record.state}{f': {reason}' if reason else ''}"]
    if record.state == PLACED:
        sentences += _delays(record)
    elif record.ended_at and record.spec.executes:
        jobs = sorted(record.jobs, key=lambda each: each.state != FAILED)
        sentences += [_ending(record, each) for each in jobs[:_JOBS_SHOWN]] or ["No job of it was running or had ended"]
        if len(jobs) > _JOBS_SHOWN:
            sentences.append(f"Its `jobs` has the other {len(jobs) - _JOBS_SHOWN}")
    return " ".join(f"{each.rstrip('.?')}." for each in sentences)


def _ending(record: RequestRecord, job: JobStatus) -> str:
    seconds = max((job.ended_at or record.ended_at) - job.started_at, 0)
    verb = job.state if job.state in (SUCCEEDED, FAILED) else "was stopped"
    status = f" with exit status {job.exit_status}" if job.exit_status else ""
    retries = restart_of(record, job.member, job.index).retries
    attempt = f", in attempt {retries + 1}" if retries else ""
    subject = f"The job {record.spec.members[job.member].name}[{job.index}]"
    detail = f": {job.detail}" if job.detail and job.state != RUNNING else ""
    return f"{subject} {verb}{status} on {job.host} after {seconds:.0f} s{attempt}{detail}"


def _delays(record: RequestRecord) -> list[str]:
    hosts = {each.host for each in displaced(record)}
    sentences = [
        f"Its jobs on {host} wait for room on another host, as that one is broken: {reason}"
        for host, reason in record.broken_hosts
        if host in hosts
    ]
    for at, member in enumerate(record.spec.members):
        if run_terms(member.run).gang and not gang_has_begun(record, at):
            ready, stopping = sum(each.member == at for each in record.jobs), len(restart_of(record, at, 0).stopping)
            earlier = f", and {stopping} of its last start have yet to stop" if stopping else ""
            sentences.append(
                f"The gang {member.name} has not begun: {ready} of {member.count} ranks are ready{earlier}"
            )
    return sentences
