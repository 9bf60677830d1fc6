"""Run the annex's checks."""

from collections.abc import Iterator, Sequence

from chaos.checker import progress
from chaos.checker.annex import bookings, changes, endings, events, hosts, overdue, papers, policies
from chaos.checker.annex.courses import courses_of
from chaos.checker.evidence import gather, is_stream
from chaos.checker.inventory import Inventory
from chaos.checker.lives import Lives, trace
from chaos.checker.verdict import Judgement, Kind, Violation, violation
from chaos.history import AUDIT, Operation, PhaseName


def check(operations: Sequence[Operation], plain: Lives, phases: dict[PhaseName, int]) -> Judgement:
    """The event stream also tells of the `plain` requests."""
    evidence, inventory, config = gather(operations), Inventory(operations), papers.Config(operations)
    lives = trace(evidence, fixed=False)
    courses, unsettled = courses_of(lives, evidence), overdue.check(operations, phases)
    streams = [each for each in operations if is_stream(each) and each.status == 200]
    found = [
        *lives.violations,
        *changes.check(courses, operations, inventory),
        *endings.check(courses, lives.phantoms),
        *bookings.check(courses, lives.phantoms, operations, inventory, config),
        *policies.check(courses, operations, config),
        *papers.check(operations, config),
        *hosts.check(operations),
        *events.check(streams, [*plain.placements, *lives.placements], to_the_end="done" in phases),
        *_check_audits(operations),
        *progress.check_replies(operations, annex=True),
        *unsettled.violations,
    ]
    return Judgement(found, unsettled.doubts)


def _check_audits(operations: Sequence[Operation]) -> Iterator[Violation]:
    for operation in operations:
        if operation.method == AUDIT and operation.status == 200 and (found := operation.reply["differences"]):
            yield violation(Kind.FAILED_AUDIT, f"an audit found {len(found)}, the first in {found[0]}", operation)
