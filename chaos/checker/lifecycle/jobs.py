"""The checks on dependencies and on gangs of jobs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from chaos.checker.evidence import Document, Violation, ViolationKind, target, violation
from chaos.checker.lifecycle.histories import RequestHistory
from chaos.history import Operation


class _JobCall(NamedTuple):
    """A pull that listed a job, or a report on it that may have been stored."""

    call: Operation
    job: Document


def check_jobs(histories: Sequence[RequestHistory], operations: Sequence[Operation]) -> Iterator[Violation]:
    pulls, reports = _job_calls(operations)
    holders: dict[str, list[RequestHistory]] = defaultdict(list)
    for history in histories:
        holders[history.id].append(history)
    for history in histories:
        parts = [_dependency(history, holders[id], reports[id]) for id in history.request.get("after", ())]
        if history.request.get("run", {}).get("gang"):
            parts.append(_gang(history, pulls[history.id], reports[history.id]))
        yield from (found for part in parts if (found := next(part, None)))


def _job_calls(operations: Sequence[Operation]) -> tuple[dict[str, list[_JobCall]], dict[str, list[_JobCall]]]:
    """The pulls and the reports, by request."""
    pulls, reports = defaultdict[str, list[_JobCall]](list), defaultdict[str, list[_JobCall]](list)
    calls, jobs = [each for each in operations if target(each).action == "jobs"], {}
    for call in (each for each in calls if each.status == 200):
        for job in call.reply["jobs"]:
            jobs[job["key"]] = job
            pulls[job["request"]].append(_JobCall(call, job))
    for call in (each for each in calls if each.method == "PUT"):
        # A replica may have stored it, lost the reply, and then refused its own repeat.
        reports[call.body["request"]].append(_JobCall(call, jobs[call.path.rpartition("/")[2]]))
    return pulls, reports


def _dependency(history: RequestHistory, holders: list[RequestHistory], reports: list[_JobCall]) -> Iterator[Violation]:
    """It is placed only after the other has succeeded, and does not fail because of one that did."""
    life = history.life
    meant = [each for each in holders if each.life.start < life.sure_from and life.start < each.life.end]
    if len(meant) != 1 or not (meant[0].life.sure_from < life.start and life.sure_from < meant[0].life.sure_until):
        return  # The id may have had another holder.
    (other,) = meant
    successes = [
        each for each in reports if each.call.body["state"] == "succeeded" and each.call.invoked > other.life.start
    ]
    succeeded = next((look for look in other.looks if look.state == "succeeded"), None)
    for look in history.looks:
        done = {each.job["index"] for each in successes if each.call.invoked < look.call.completed}
        if (look.state == "placed" or "placed_at" in look.view) and len(done) < other.request.get("count", 1):
            summary = f"{history.id} was placed before {other.id} had succeeded"
            yield violation(ViolationKind.BROKEN_CONSTRAINT, summary, life.shown_by, look.call)
        if succeeded and look.view.get("cause", "").startswith(f"its dependency {other.id} "):
            summary = f"{history.id} failed because of {other.id}, which had succeeded"
            yield violation(ViolationKind.ENDED_EARLY, summary, succeeded.call, look.call)


def _gang(history: RequestHistory, pulls: list[_JobCall], reports: list[_JobCall]) -> Iterator[Violation]:
    """No rank may begin before all are claimed, and none goes on once another has failed."""
    life, count = history.life, history.request.get("count", 1)
    for pull, job in pulls:
        if not life.sure_from < pull.invoked <= pull.completed < life.sure_until:
            continue
        peers = [each for each in reports if life.start < each.call.invoked and each.job["retries"] == job["retries"]]
        ready = {each.job["index"] for each in peers if each.call.invoked < pull.completed}
        if not job["awaits_peers"] and len(ready) < count:
            summary = f"a rank of {history.id} was told to begin when {len(ready)} of {count} were ready"
            yield violation(ViolationKind.PARTIAL, summary, pull)
        for report, _ in peers:
            is_stored = report.status == 204 and life.sure_from < report.invoked and report.completed < pull.invoked
            # An attempt's first end stands, and a later one is acknowledged as a repeat.
            rivals = (each.call for each in peers if each.call.invoked < report.completed)
            is_repeat = any(each.body == report.body | {"state": "succeeded"} for each in rivals)
            if is_stored and report.body["state"] == "failed" and not is_repeat:
                summary = f"a rank of {history.id} goes on, though another has failed"
                yield violation(ViolationKind.PARTIAL, summary, report, pull)
