"""The checks on how requests change, end and add up.

A request is whole, keeps its rules, and changes only as some call or one of its own terms explains. It expires only
when one of its times is up. What requests certainly held between two reads is within every capacity and quota, and
the counters show it.
"""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from chaos.checker import safety
from chaos.checker.evidence import NEVER, Violation, ViolationKind, target, violation
from chaos.checker.inventory import Claims, InventoryModel, Key, Register, capacities, shown, thousandths
from chaos.checker.lifecycle.config_model import ConfigModel, quota_of
from chaos.checker.lifecycle.histories import Look, RequestHistory, chain
from chaos.checker.placements import Phantom
from chaos.history import SECOND, Operation


def check_changes(
    histories: Sequence[RequestHistory], operations: Sequence[Operation], inventory: InventoryModel
) -> Iterator[Violation]:
    ends = _job_ends(operations)
    for history in histories:
        parts = (
            _shape(history, inventory),
            _order(history),
            _sizes(history),
            _terms(history),
            _jobs(history, ends[history.id]),
        )
        yield from (found for part in parts if (found := next(part, None)))


def _shape(history: RequestHistory, inventory: InventoryModel) -> Iterator[Violation]:
    for look in history.looks:
        instances = look.view["instances"]
        ended = [job for job in look.view.get("jobs", ()) if job["state"] != "running"]
        if history.request.get("run", {}).get("gang"):  # A rank keeps its room while its gang may start again.
            ended = []
        if look.state != "placed":
            if instances or look.moves:
                yield violation(ViolationKind.LEAK, f"{history.id} is {look.state}, and still has hosts", look.call)
            continue
        if problem := safety.missing_parts(history.request | {"count": look.instances_wanted}, [*instances, *ended]):
            yield violation(ViolationKind.PARTIAL, f"{history.id} {problem}", look.call)
        targets = {move["index"]: move | {"host": move["target"]} for move in look.moves}
        for each in instances, [targets.get(instance["index"], instance) for instance in instances]:
            for problem in safety.broken_rules(history.request, each, inventory, []):
                yield violation(ViolationKind.BROKEN_CONSTRAINT, f"{history.id} {problem}", look.call)
    for look, hosts, since in history.arrivals():
        for host in sorted(host for host in hosts if not inventory.maybe_ready(host, since, look.call.completed)):
            yield violation(
                ViolationKind.BROKEN_CONSTRAINT, f"{history.id} was put on {host}, which was draining", look.call
            )


def _order(history: RequestHistory) -> Iterator[Violation]:
    for before, look in history.steps():
        if before is None:
            continue
        if "ended_at" in before.view and look.view.get("ended_at") != before.view["ended_at"]:
            summary = f"{history.id} is {look.state}, after it had ended as {before.state}"
            yield violation(ViolationKind.RESURRECTED, summary, before.call, look.call)
        elif look.run and look.run == before.run and (problem := _unexplained_move(history, before, look)):
            yield violation(ViolationKind.DOUBLED, f"{history.id} {problem}", before.call, look.call)


def _unexplained_move(history: RequestHistory, before: Look, look: Look) -> str | None:
    if history.request.keys() & {"reschedule", "unit"}:
        return None
    window = before.call.invoked, look.call.completed
    kept = min(history.values("count", *window, 1))
    confirms = history.actions("confirm", *window)
    confirmed = {(hop["index"], hop["target"]) for each in confirms for hop in each.body["moves"]}
    for index, host in look.hosts.items():
        if index < kept and host != before.hosts.get(index) and (index, host) not in confirmed:
            return f"is on {host}, though nobody confirmed a move there"
    if any(move not in before.moves for move in look.moves) and not history.actions("move", *window):
        return "has a move under way that nobody began"
    dropped = [move for move in before.moves if move not in look.moves and move["index"] in look.hosts]
    if dropped and not (confirms or history.actions("abort", *window)):
        return f"has lost its claim on {dropped[0]['target']}, though nobody confirmed or aborted the move"
    return None


def _sizes(history: RequestHistory) -> Iterator[Violation]:
    if "phases" in history.request:
        yield from _phases(history)
        return
    size = Register(history.size)
    for resize in (resizes := history.changes("resources")):
        size.write(resize.body["resources"]["slot"], resize)
    for look in history.looks:
        if look.size not in size.during(look.call.invoked, look.call.completed):
            last = [each for each in resizes if each.completed < look.call.invoked][-1:]
            summary = f"{history.id} has the size {look.size:g}, against the resizes before it"
            yield violation(ViolationKind.LOST, summary, *last, look.call)


def _terms(history: RequestHistory) -> Iterator[Violation]:
    for look in history.looks:
        seen = look.view | {"count": look.instances_wanted}
        for field, default in ("count", 1), ("priority", 0), ("max_runtime", NEVER):
            if (value := seen.get(field, default)) not in history.values(
                field, look.call.invoked, look.call.completed, default
            ):
                last = [each for each in history.changes(field) if each.completed < look.call.invoked][-1:]
                summary = f"{history.id} has the {field} {value:g}, against the calls before it"
                yield violation(ViolationKind.LOST, summary, *last, look.call)


def _phases(history: RequestHistory) -> Iterator[Violation]:
    first = history.request["phases"][0]
    for look in history.looks:
        due = history.bounds(look, "placed_at")[0] + first["duration"] * SECOND
        if look.run and look.size < first["resources"]["slot"] and look.call.completed < due:
            summary = f"{history.id} gave up the room of a phase that had not ended"
            yield violation(ViolationKind.ENDED_EARLY, summary, history.life.shown_by, look.call)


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


def _jobs(history: RequestHistory, ends: list[tuple[Operation, int]]) -> Iterator[Violation]:
    life = history.life
    if history.request.get("run", {}).get("gang"):
        return
    for report, index in ends[bisect.bisect(ends, life.sure_from, key=lambda end: end[0].completed) :]:
        if life.sure_from < report.invoked and report.completed < life.sure_until:
            for look in history.looks:
                if look.call.invoked > report.completed and index in look.hosts:
                    yield violation(
                        ViolationKind.LEAK, f"{history.id} keeps the room of a job that has ended", report, look.call
                    )


def check_expiries(histories: Sequence[RequestHistory]) -> Iterator[Violation]:
    for history in histories:
        yield from _expiries(history)


def _expiries(history: RequestHistory) -> Iterator[Violation]:
    look = next((each for each in history.looks if each.state == "expired"), None)
    if look is None:
        return
    ended, limits = history.bounds(look, "ended_at")[1], list(_limits(history, look))
    if not any(due <= ended for due, _ in limits):
        due, proof = min(limits, key=lambda limit: limit[0], default=(None, history.life.shown_by))
        cause = "though it has no time limit" if due is None else f"at least {(due - ended) / SECOND:.2f} s early"
        yield violation(ViolationKind.ENDED_EARLY, f"{history.id} expired {cause}", proof, look.call)


def _limits(history: RequestHistory, expired: Look) -> Iterator[tuple[float, Operation]]:
    """The earliest moment at which each of its times can have been up, and the call that shows it."""
    request, life = history.request, history.life
    placed = history.bounds(expired, "placed_at")[0], life.shown_by
    may_wait = request.get("preemptible") or "unit" in request or not any(look.run for look in history.looks)
    if may_wait and request.get("wait", "forever") != "forever":
        yield life.start + request["wait"] * SECOND, life.shown_by
    if "max_runtime" in expired.view:
        yield placed[0] + expired.view["max_runtime"] * SECOND, life.shown_by
    if "ttl" in request:
        renewals = (each for each in history.actions("renew") if each.status == 200 and each.reply["state"] == "placed")
        since, proof = max([placed, *((each.invoked, each) for each in renewals)], key=lambda start: start[0])
        yield since + request["ttl"] * SECOND, proof


_SCOPES: dict[str, Literal["host", "pool", "tenant"]] = {"hosts": "host", "pools": "pool", "tenants": "tenant"}


class _Span(NamedTuple):
    start: float
    end: float
    claims: Claims
    history: RequestHistory
    proof: tuple[Operation, ...]


def check_bookings(
    histories: Sequence[RequestHistory],
    phantoms: Sequence[Phantom],
    operations: Sequence[Operation],
    inventory: InventoryModel,
    config: ConfigModel,
) -> Iterator[Violation]:
    spans = [span for history in histories for span in _spans(history) if span.claims]
    reads = [(each, counters) for each in operations if (counters := list(_counters(each)))]
    lives = [(each.start, each.end) for each in phantoms] + [(each.life.start, each.life.end) for each in histories]

    def limit(key: Key, start: float, end: float) -> float:
        if key.scope != "tenant":
            return max(capacities(key, inventory, start, end))
        tenants = config.documents["tenants"]
        documents = tenants[key.name].during(start, end)
        quotas = (quota_of(each, lambda name: next(iter(tenants[name].during(end, end)))) for each in documents)
        return max(thousandths(quota[key.resource]) if key.resource in quota else NEVER for quota in quotas)

    exceeded: set[Key] = set()
    for newcomer, standing in _sweep(spans):
        for key in newcomer.claims:
            holders = [each for each in standing if key in each.claims]
            # Lowering a quota evicts nothing, so the one that counts is that which the last of them met.
            most = limit(key, max(each.history.life.start for each in holders), newcomer.start)
            if (used := sum(each.claims[key] for each in holders)) > most and key not in exceeded:
                exceeded.add(key)
                ids = ", ".join(each.history.id for each in holders)
                summary = f"{key} is {shown(int(most))}, but {shown(used)} was held at once by {ids}"
                yield violation(_excess(key), summary, *(call for each in holders for call in each.proof))
    for read, counters in reads:
        for key, used in counters:
            if used > (most := limit(key, config.described.get(key.name, 0), read.completed)):
                yield violation(_excess(key), f"{key} is {shown(int(most))}, but {shown(used)} counts as used", read)
            elif used and not any(start < read.completed and read.invoked < end for start, end in reversed(lives)):
                yield violation(
                    ViolationKind.LEAK, f"{key} counts {shown(used)} as used, when no request can stand", read
                )
    yield from _check_floors(spans, reads)


def _excess(key: Key) -> ViolationKind:
    return ViolationKind.OVER_QUOTA if key.scope == "tenant" else ViolationKind.OVERBOOKED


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
                yield violation(
                    ViolationKind.LOST, summary, *(span.proof[0] for span in standing if key in span.claims), read
                )
                break


def _sweep(spans: list[_Span]) -> Iterator[tuple[_Span, list[_Span]]]:
    """Each span, with all that held as it began."""
    standing: list[_Span] = []
    for span in sorted(spans, key=lambda each: each.start):
        standing = [*(each for each in standing if each.end > span.start), span]
        yield span, standing


def _spans(history: RequestHistory) -> Iterator[_Span]:
    """They do not overlap. During a look, it held the less of what it held just before and just after."""
    links = [
        _Span(one.call.completed, other.call.invoked, _held(history, one, other), history, (one.call, other.call))
        for one, other in itertools.pairwise(chain(history.looks))
    ]
    yield from links
    for one, other in itertools.pairwise(links):
        yield _Span(one.end, other.start, one.claims & other.claims, history, (one.proof[0], other.proof[1]))


def _held(history: RequestHistory, one: Look, other: Look) -> Claims:
    """What it cannot have let go of between the two."""
    claims: Claims = Counter()
    request, window = history.request, (one.call.invoked, other.call.completed)
    if not one.run or one.run != other.run:
        return claims
    resizes = (each.body["resources"]["slot"] for each in history.changes("resources", *window))
    size = thousandths(min(one.size, other.size, *resizes))
    kept = [each for each in other.view["instances"] if each["index"] < min(history.values("count", *window, 1))]
    claims[Key("tenant", request["tenant"], history.resource)] = size * len(kept)
    # It takes two changes of host to go away and come back.
    if "unit" in request or len(history.actions("confirm", *window)) + ("reschedule" in request) > 1:
        return claims
    stayed = [each for each in kept if one.hosts.get(each["index"]) == each["host"]]
    places = (*stayed, *(move | {"host": move["target"]} for move in other.moves if move in one.moves))
    for place in places:
        claims[Key("host", place["host"], history.resource)] += size
    for _, resource, pool in {(each["index"], *item) for each in places for item in each.get("pools", {}).items()}:
        claims[Key("pool", pool, resource)] += thousandths(request["shared"][resource])
    return claims


def _counters(read: Operation) -> Iterator[tuple[Key, int]]:
    if read.method == "GET" and read.status == 200 and (scope := _SCOPES.get(target(read).collection)):
        for view in read.reply.get("items", ()):
            for resource, used in view["used"].items():
                yield Key(scope, view["name"], resource), thousandths(used)
