"""A request is whole and keeps its rules, and it changes only as some call or some term of its own explains."""

import bisect
from collections import defaultdict
from collections.abc import Iterator, Sequence

from chaos.checker import rules
from chaos.checker.annex.courses import Course, Look
from chaos.checker.evidence import target
from chaos.checker.inventory import Inventory, Register
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import SECOND, Operation


def check(courses: Sequence[Course], operations: Sequence[Operation], inventory: Inventory) -> Iterator[Violation]:
    ends = _job_ends(operations)
    for course in courses:
        parts = _shape(course, inventory), _order(course), _sizes(course), _jobs(course, ends[course.id])
        yield from (found for part in parts if (found := next(part, None)))


def _shape(course: Course, inventory: Inventory) -> Iterator[Violation]:
    for look in course.looks:
        instances = look.view["instances"]
        ended = [job for job in look.view.get("jobs", ()) if job["state"] != "running"]
        if look.state != "placed":
            if instances or look.moves:
                yield violation(Kind.LEAK, f"{course.id} is {look.state}, and still has hosts", look.call)
            continue
        if problem := rules.missing_parts(course.request, [*instances, *ended]):
            yield violation(Kind.PARTIAL, f"{course.id} {problem}", look.call)
        targets = {move["index"]: move | {"host": move["target"]} for move in look.moves}
        for each in instances, [targets.get(instance["index"], instance) for instance in instances]:
            for problem in rules.broken_rules(course.request, each, inventory, []):
                yield violation(Kind.BROKEN_CONSTRAINT, f"{course.id} {problem}", look.call)
    for look, hosts, since in course.arrivals():
        for host in sorted(host for host in hosts if not inventory.maybe_ready(host, since, look.call.completed)):
            yield violation(Kind.BROKEN_CONSTRAINT, f"{course.id} was put on {host}, which was draining", look.call)


def _order(course: Course) -> Iterator[Violation]:
    for before, look in course.steps():
        if before is None:
            continue
        if "ended_at" in before.view and look.view.get("ended_at") != before.view["ended_at"]:
            summary = f"{course.id} is {look.state}, after it had ended as {before.state}"
            yield violation(Kind.RESURRECTED, summary, before.call, look.call)
        elif look.stint and look.stint == before.stint and (problem := _unexplained_move(course, before, look)):
            yield violation(Kind.DOUBLED, f"{course.id} {problem}", before.call, look.call)


def _unexplained_move(course: Course, before: Look, look: Look) -> str | None:
    if course.request.keys() & {"reschedule", "unit"}:
        return None
    window = before.call.invoked, look.call.completed
    confirms = course.actions("confirm", *window)
    confirmed = {(hop["index"], hop["target"]) for each in confirms for hop in each.body["moves"]}
    for index, host in look.hosts.items():
        if host != before.hosts.get(index) and (index, host) not in confirmed:
            return f"is on {host}, though nobody confirmed a move there"
    if any(move not in before.moves for move in look.moves) and not course.actions("move", *window):
        return "has a move under way that nobody began"
    dropped = [move for move in before.moves if move not in look.moves and move["index"] in look.hosts]
    if dropped and not (confirms or course.actions("abort", *window)):
        return f"has lost its claim on {dropped[0]['target']}, though nobody confirmed or aborted the move"
    return None


def _sizes(course: Course) -> Iterator[Violation]:
    if "phases" in course.request:
        yield from _phases(course)
        return
    size = Register(course.request["resources"]["slot"])
    for resize in (resizes := course.actions("resize")):
        size.write(resize.body["resources"]["slot"], resize)
    for look in course.looks:
        if look.size not in size.during(look.call.invoked, look.call.completed):
            last = [each for each in resizes if each.completed < look.call.invoked][-1:]
            summary = f"{course.id} has the size {look.size:g}, against the resizes before it"
            yield violation(Kind.LOST, summary, *last, look.call)


def _phases(course: Course) -> Iterator[Violation]:
    first = course.request["phases"][0]
    for look in course.looks:
        due = course.bounds(look, "placed_at")[0] + first["duration"] * SECOND
        if look.stint and look.size < first["resources"]["slot"] and look.call.completed < due:
            summary = f"{course.id} gave up the room of a phase that had not ended"
            yield violation(Kind.ENDED_EARLY, summary, course.life.shown_by, look.call)


def _job_ends(operations: Sequence[Operation]) -> dict[str, list[tuple[Operation, int]]]:
    """By request, the acknowledged reports that a job has ended, each with its instance."""
    indices: dict[str, int] = {}
    ends: dict[str, list[tuple[Operation, int]]] = defaultdict(list)
    for operation in operations:
        if target(operation).action != "jobs":
            continue
        if operation.status == 200:
            indices |= {job["key"]: job["index"] for job in operation.reply["jobs"]}
        elif operation.status == 204 and operation.body["state"] != "running":
            ends[operation.body["request"]].append((operation, indices[operation.path.rpartition("/")[2]]))
    return ends


def _jobs(course: Course, ends: list[tuple[Operation, int]]) -> Iterator[Violation]:
    life = course.life
    for report, index in ends[bisect.bisect(ends, life.sure_from, key=lambda end: end[0].completed) :]:
        if life.sure_from < report.invoked and report.completed < life.sure_until:
            for look in course.looks:
                if look.call.invoked > report.completed and index in look.hosts:
                    yield violation(Kind.LEAK, f"{course.id} keeps the room of a job that has ended", report, look.call)
