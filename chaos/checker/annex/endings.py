"""A request loses its place only to one of higher priority, if it allows that, or when one of its own times is up."""

from collections.abc import Iterator, Sequence

from chaos.checker.annex.courses import Course, Look
from chaos.checker.lives import Phantom, Placement
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import SECOND, Operation


def check(courses: Sequence[Course], phantoms: Sequence[Phantom]) -> Iterator[Violation]:
    rivals: list[tuple[Placement | Phantom, float]] = [(each.life, _placed_for_good(each)) for each in courses]
    rivals += [(each, each.end) for each in phantoms]
    for course in courses:
        yield from (found for part in (_evictions(course, rivals), _expiries(course)) if (found := next(part, None)))


def _placed_for_good(course: Course) -> float:
    """After this moment it can have evicted nobody."""
    settled = (look for look in course.looks if look.state != "pending" and not course.request.get("preemptible"))
    return next((look.call.completed for look in settled if "unit" not in course.request), course.life.end)


def _evictions(course: Course, rivals: list[tuple[Placement | Phantom, float]]) -> Iterator[Violation]:
    request, priority = course.request, course.request.get("priority", 0)
    for before, look in course.steps():
        lost_place = before and before.stint not in (None, look.stint) and "ended_at" not in look.view
        preempted = look.state == "preempted" and not (before and before.state == "preempted")
        if "unit" in request or not (lost_place or preempted):
            continue
        since, until = course.since(before), look.call.completed
        if not request.get("preemptible"):
            cause = "it is not preemptible"
        elif not any(
            each.request.get("priority", 0) > priority and each.start < until and since < last for each, last in rivals
        ):
            cause = f"nothing above its priority of {priority} can have been placed meanwhile"
        elif preempted and request.get("wait") == "forever":
            cause = "it should be waiting again"
        else:
            continue
        yield violation(
            Kind.WRONGLY_EVICTED, f"{course.id} was evicted, but {cause}", before and before.call, look.call
        )


def _expiries(course: Course) -> Iterator[Violation]:
    look = next((each for each in course.looks if each.state == "expired"), None)
    if look is None:
        return
    ended, limits = course.bounds(look, "ended_at")[1], list(_limits(course, look))
    if not any(due <= ended for due, _ in limits):
        due, proof = min(limits, key=lambda limit: limit[0], default=(None, course.life.shown_by))
        cause = "though it has no time limit" if due is None else f"at least {(due - ended) / SECOND:.2f} s early"
        yield violation(Kind.ENDED_EARLY, f"{course.id} expired {cause}", proof, look.call)


def _limits(course: Course, expired: Look) -> Iterator[tuple[float, Operation]]:
    """The earliest moment at which each of its times can have been up, and the call that shows it."""
    request, life = course.request, course.life
    placed = course.bounds(expired, "placed_at")[0], life.shown_by
    may_wait = request.get("preemptible") or "unit" in request or not any(look.stint for look in course.looks)
    if may_wait and request.get("wait", "forever") != "forever":
        yield life.start + request["wait"] * SECOND, life.shown_by
    if "max_runtime" in request:
        yield placed[0] + request["max_runtime"] * SECOND, life.shown_by
    if "ttl" in request:
        renewals = (each for each in course.actions("renew") if each.status == 200 and each.reply["state"] == "placed")
        since, proof = max([placed, *((each.invoked, each) for each in renewals)], key=lambda start: start[0])
        yield since + request["ttl"] * SECOND, proof
