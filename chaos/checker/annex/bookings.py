"""What requests certainly held between two looks is within every capacity and quota, and the counters show it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from chaos.checker.annex.courses import Course, Look, chain
from chaos.checker.annex.papers import Config
from chaos.checker.counters import Claims, Key, capacities, shown, thousandths
from chaos.checker.evidence import NEVER, target
from chaos.checker.inventory import Inventory
from chaos.checker.lives import Phantom
from chaos.checker.verdict import Kind, Violation, violation
from chaos.history import Operation

_SCOPES: dict[str, Literal["host", "pool", "tenant"]] = {"hosts": "host", "pools": "pool", "tenants": "tenant"}


class _Span(NamedTuple):
    start: float
    end: float
    claims: Claims
    course: Course
    proof: tuple[Operation, ...]


def check(
    courses: Sequence[Course],
    phantoms: Sequence[Phantom],
    operations: Sequence[Operation],
    inventory: Inventory,
    config: Config,
) -> Iterator[Violation]:
    spans = [span for course in courses for span in _spans(course) if span.claims]
    reads = [(each, counters) for each in operations if (counters := list(_counters(each)))]
    lives = [(each.start, each.end) for each in phantoms] + [(each.life.start, each.life.end) for each in courses]

    def limit(key: Key, start: float, end: float) -> float:
        if key.scope != "tenant":
            return max(capacities(key, inventory, start, end))
        quotas = ((each or {}).get("quota", {}) for each in config.documents["tenants"][key.name].during(start, end))
        return max(thousandths(quota[key.resource]) if key.resource in quota else NEVER for quota in quotas)

    exceeded: set[Key] = set()
    for newcomer, standing in _sweep(spans):
        for key in newcomer.claims:
            holders = [each for each in standing if key in each.claims]
            # Lowering a quota evicts nothing, so the one that counts is that which the last of them met.
            most = limit(key, max(each.course.life.start for each in holders), newcomer.start)
            if (used := sum(each.claims[key] for each in holders)) > most and key not in exceeded:
                exceeded.add(key)
                ids = ", ".join(each.course.id for each in holders)
                summary = f"{key} is {shown(int(most))}, but {shown(used)} was held at once by {ids}"
                yield violation(_excess(key), summary, *(call for each in holders for call in each.proof))
    for read, counters in reads:
        for key, used in counters:
            if used > (most := limit(key, config.described.get(key.name, 0), read.completed)):
                yield violation(_excess(key), f"{key} is {shown(int(most))}, but {shown(used)} counts as used", read)
            elif used and not any(start < read.completed and read.invoked < end for start, end in reversed(lives)):
                yield violation(Kind.LEAK, f"{key} counts {shown(used)} as used, when no request can stand", read)
    yield from _check_floors(spans, reads)


def _excess(key: Key) -> Kind:
    return Kind.OVER_QUOTA if key.scope == "tenant" else Kind.OVERBOOKED


def _check_floors(spans: list[_Span], reads: list[tuple[Operation, list[tuple[Key, int]]]]) -> Iterator[Violation]:
    coming, begun = sorted(spans, key=lambda span: -span.start), list[_Span]()
    for read, counters in sorted(reads, key=lambda each: each[0].invoked):
        while coming and coming[-1].start < read.invoked:
            begun.append(coming.pop())
        begun = [span for span in begun if span.end > read.invoked]
        standing = [span for span in begun if span.end > read.completed]
        for key, used in counters:
            if used < (least := sum(span.claims[key] for span in standing)):
                summary = f"{key} counts {shown(used)} as used, but requests that stood hold {shown(least)}"
                yield violation(Kind.LOST, summary, *(span.proof[0] for span in standing if key in span.claims), read)
                break


def _sweep(spans: list[_Span]) -> Iterator[tuple[_Span, list[_Span]]]:
    """Each span, with all that held as it began."""
    standing: list[_Span] = []
    for span in sorted(spans, key=lambda each: each.start):
        standing = [*(each for each in standing if each.end > span.start), span]
        yield span, standing


def _spans(course: Course) -> Iterator[_Span]:
    """They do not overlap. During a look, it held the less of what it held just before and just after."""
    links = [
        _Span(one.call.completed, other.call.invoked, _held(course, one, other), course, (one.call, other.call))
        for one, other in itertools.pairwise(chain(course.looks))
    ]
    yield from links
    for one, other in itertools.pairwise(links):
        yield _Span(one.end, other.start, one.claims & other.claims, course, (one.proof[0], other.proof[1]))


def _held(course: Course, one: Look, other: Look) -> Claims:
    """What it cannot have let go of between the two."""
    claims: Claims = Counter()
    request, window = course.request, (one.call.invoked, other.call.completed)
    if not one.stint or one.stint != other.stint:
        return claims
    resizes = (each.body["resources"]["slot"] for each in course.actions("resize", *window))
    size = thousandths(min(one.size, other.size, *resizes))
    claims[Key("tenant", request["tenant"], "slot")] = size * len(other.hosts)
    # It takes two changes of host to go away and come back.
    if "unit" in request or len(course.actions("confirm", *window)) + ("reschedule" in request) > 1:
        return claims
    stayed = [each for each in other.view["instances"] if one.hosts.get(each["index"]) == each["host"]]
    for seat in (*stayed, *(move | {"host": move["target"]} for move in other.moves if move in one.moves)):
        claims[Key("host", seat["host"], "slot")] += size
        for resource, pool in seat.get("pools", {}).items():
            claims[Key("pool", pool, resource)] += thousandths(request["shared"][resource])
    return claims


def _counters(read: Operation) -> Iterator[tuple[Key, int]]:
    if read.method == "GET" and read.status == 200 and (scope := _SCOPES.get(target(read).collection)):
        for view in read.reply.get("items", ()):
            for resource, used in view["used"].items():
                yield Key(scope, view["name"], resource), thousandths(used)
