"""A healed cluster works again, and every reply is one that the workload's calls can get."""

from collections.abc import Iterator, Sequence

from chaos.checker.evidence import is_background, is_submission
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import SECOND, Operation

_LEAST_ATTEMPTS = 10
_EXPECTED_CODES = ("no_room", "never_fits", "undecided", "id_conflict", "in_use", "not_found")
_ANNEX_CODES = (*_EXPECTED_CODES, "quota", "gate_closed", "not_placed", "move_conflict", "changed")


def check_replies(operations: Sequence[Operation], *, annex: bool) -> Iterator[Violation]:
    for operation in operations:
        status = operation.status
        if status is None or status < 300 or status in (429, 503):
            continue
        expected = operation.code in (_ANNEX_CODES if annex else _EXPECTED_CODES)
        if not expected or (status == 404 and not _may_be_absent(operation)):
            summary = f"{operation.method} {operation.path} got {status} {operation.code or ''}"
            yield violation(Kind.UNEXPECTED_REPLY, summary.strip(), operation)


def check_progress(operations: Sequence[Operation], healed: int, gave_up: int | None) -> Iterator[Violation]:
    """The workload repeats a call until it is answered, and says when it gives up."""
    after = [operation for operation in operations if operation.invoked > healed and not is_background(operation)]
    for operation in after:
        if is_submission(operation) and operation.code in ("no_room", "never_fits"):
            yield violation(Kind.NO_PROGRESS, f"after healing, {operation.replica} refused the free seats", operation)
    failed: list[Operation] = []
    while after and (after[-1].in_doubt or after[-1].code == "undecided"):
        failed.append(after.pop())
    if gave_up and len(failed) >= _LEAST_ATTEMPTS:
        first, last = failed[-1], failed[0]
        seconds = (last.completed - first.invoked) / SECOND
        summary = f"after healing, {last.method} {last.path} failed {len(failed)} times in {seconds:.0f} s"
        yield violation(Kind.NO_PROGRESS, summary, first, last)


def _may_be_absent(operation: Operation) -> bool:
    """What is deleted twice is not found the second time, and a request may have gone before it is acted on."""
    if operation.path.startswith("/v1/requests"):
        return operation.method == "GET" or (operation.method == "POST" and not is_submission(operation))
    return operation.method in ("GET", "DELETE") or operation.path.startswith("/v1/hosts/")
