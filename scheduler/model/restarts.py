"""Starting jobs again in the room that they hold: one instance, or all the ranks of a gang."""

from collections.abc import Iterable

from msgspec import structs

from scheduler.model.jobs import FAILED, RUNNING, STOPPED, JobStatus, Restart, run_terms
from scheduler.model.requests import RequestRecord


def restart_of(record: RequestRecord, member: int, index: int) -> Restart:
    """The counts of one instance, which for a rank are those of its gang."""
    number = 0 if record.restarts and run_terms(record.spec.members[member].run).gang else index
    found = (each for each in record.restarts if each.index == number and each.member == member)
    return next(found, None) or Restart(member, number)


def with_restarts(record: RequestRecord, restarts: Iterable[Restart]) -> RequestRecord:
    by_instance = {(each.member, each.index): each for each in (*record.restarts, *restarts)}
    return structs.replace(record, restarts=tuple(by_instance[at] for at in sorted(by_instance)))


def gang_has_begun(record: RequestRecord, member: int) -> bool:
    """Whether its ranks may run: every one is claimed, and those of its last start have stopped."""
    claimed = sum(each.member == member for each in record.jobs)
    return claimed >= record.spec.members[member].count and not restart_of(record, member, 0).stopping


def gang_restarted(record: RequestRecord, member: int, *, spends_retry: bool) -> RequestRecord:
    """All its ranks are to stop, and to be claimed again under new keys."""
    before = restart_of(record, member, 0)
    ranks = [each for each in record.jobs if each.member == member] if gang_has_begun(record, member) else []
    running = tuple((each.host, each.attempt) for each in ranks if each.state == RUNNING)
    after = Restart(member, 0, before.starts + 1, before.retries + spends_retry, (*before.stopping, *running))
    others = tuple(each for each in record.jobs if each.member != member)
    return with_restarts(structs.replace(record, jobs=others), [after])


def gang_stopped(record: RequestRecord, member: int, hosts: Iterable[str], cause: str) -> RequestRecord:
    """None of its ranks runs again. `hosts` are theirs, by index. They keep their room until the record is settled."""
    statuses = {(each.member, each.index): each for each in record.jobs}
    for index, host in enumerate(hosts):
        status = statuses.get((member, index)) or JobStatus(member, index, host, "", record.started_at)
        if status.state == RUNNING:
            statuses[member, index] = structs.replace(status, state=STOPPED, detail=cause, keeps_room=True)
    return structs.replace(record, jobs=tuple(statuses[at] for at in sorted(statuses)))


def after_moves(record: RequestRecord, moved: Iterable[tuple[int, int]]) -> RequestRecord:
    """A gang whose rank has moved starts again as a whole. If it had begun, that takes a retry, or fails it."""
    for member, index in dict(sorted(moved, reverse=True)).items():
        terms, ranks = run_terms(record.spec.members[member].run), [j for j in record.jobs if j.member == member]
        if not terms.gang or not ranks or any(each.state in (FAILED, STOPPED) for each in ranks):
            continue
        begun = gang_has_begun(record, member)
        if not begun or restart_of(record, member, 0).retries < terms.retries:
            record = gang_restarted(record, member, spends_retry=begun)
            continue
        detail = "it was moved, and its gang has no retry left"
        failed = structs.replace(ranks[index], state=FAILED, exit_status=None, detail=detail, keeps_room=True)
        record = structs.replace(record, jobs=tuple(failed if each is ranks[index] else each for each in record.jobs))
        record = gang_stopped(record, member, (each.host for each in ranks), f"rank {index} was moved")
    return record
