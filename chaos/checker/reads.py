"""The checks on replies: reads agree with the edits before them, and a healed cluster works again."""

from collections.abc import Iterator, Sequence
from typing import Literal

from chaos.checker.evidence import (
    Document,
    Violation,
    ViolationKind,
    is_background,
    is_submission,
    is_whole_list,
    target,
    violation,
)
from chaos.checker.inventory import Key, capacities, shown, thousandths
from chaos.checker.placements import Moment, ObservedPlacement, total_claims
from chaos.history import SECOND, Operation


def is_reading(operation: Operation) -> bool:
    if operation.method == "DELETE":
        return operation.path.startswith("/v1/hosts/") and not operation.in_doubt
    return operation.method == "GET" and target(operation).collection in ("hosts", "pools") and not operation.in_doubt


def check_reading(moment: Moment) -> Iterator[Violation]:
    operation, named = moment.operation, target(moment.operation)
    if operation.method == "DELETE":
        yield from _check_deletion(moment, named.name)
        return
    scope: Literal["host", "pool"] = "host" if named.collection == "hosts" else "pool"
    registers = moment.inventory.hosts if scope == "host" else moment.inventory.pools
    views = [] if operation.status != 200 else [operation.reply] if named.name else operation.reply["items"]
    seen = {view["name"] for view in views}
    for name in [named.name] if named.name else list(registers) if is_whole_list(operation) else []:
        if name not in seen and all(registers[name].during(operation.invoked, operation.completed)):
            yield violation(
                ViolationKind.STALE_READ, f"a read missed {scope} {name}, which was added before it", operation
            )
    usage = _Usage(moment)
    for view in views:
        yield from _check_description(moment, scope, view)
        yield from usage.check(scope, view)


def _check_description(moment: Moment, scope: Literal["host", "pool"], view: Document) -> Iterator[Violation]:
    operation, name = moment.operation, view["name"]
    window = operation.invoked, operation.completed
    for resource, amount in view["capacity"].items():
        key = Key(scope, name, resource)
        if thousandths(amount) not in capacities(key, moment.inventory, *window):
            yield violation(
                ViolationKind.STALE_READ, f"{key} was read as {amount}, against the edits before it", operation
            )
            return
    if scope == "host" and (view["state"] == "cordoned") not in moment.inventory.cordoned[name].during(*window):
        yield violation(
            ViolationKind.STALE_READ, f"{name} was read as {view['state']}, against the edits before it", operation
        )


class _Usage:
    def __init__(self, moment: Moment) -> None:
        self._moment = moment
        self._standing = moment.surely_standing()
        self._least = total_claims(self._standing)
        self._most = total_claims(moment.placements)

    def check(self, scope: Literal["host", "pool"], view: Document) -> Iterator[Violation]:
        for key, used in _counters(scope, view):
            if used < self._least[key]:
                summary = (
                    f"{key} counts {shown(used)} as used, but placements that stood hold {shown(self._least[key])}"
                )
                yield self._violation(ViolationKind.LOST, summary, key, self._standing)
                return
            if used > self._most[key] and used > (most := self._most[key] + self._moment.unseen_claim(key)):
                summary = f"{key} counts {shown(used)} as used, but placements can account for only {shown(most)}"
                yield self._violation(ViolationKind.LEAK, summary, key, self._moment.placements)
                return

    def _violation(self, kind: ViolationKind, summary: str, key: Key, placements: list[ObservedPlacement]) -> Violation:
        holders = (each.shown_by for each in placements if key in each.claims)
        return violation(kind, summary, *holders, self._moment.operation)


def _counters(scope: Literal["host", "pool"], view: Document) -> Iterator[tuple[Key, int]]:
    for resource in {**view["capacity"], **view["used"]}:
        yield Key(scope, view["name"], resource), thousandths(view["used"].get(resource, 0))
        for number, used in enumerate(view.get("cells_used", ())):
            yield Key("cell", view["name"], resource, number), thousandths(used.get(resource, 0))


def _check_deletion(moment: Moment, host: str) -> Iterator[Violation]:
    def is_on_host(placement: ObservedPlacement) -> bool:
        return any(instance["host"] == host for instance in placement.instances)

    operation = moment.operation
    if operation.status == 204 and (evicted := next(filter(is_on_host, moment.surely_standing()), None)):
        summary = f"host {host} was deleted while {evicted.request['id']} stood on it"
        yield violation(ViolationKind.LOST, summary, evicted.shown_by, operation)
    if operation.code == "in_use" and not moment.phantoms and not any(map(is_on_host, moment.placements)):
        yield violation(
            ViolationKind.LEAK, f"host {host} was said to be in use, but no placement can be on it", operation
        )


_LEAST_ATTEMPTS = 10
_EXPECTED_CODES = ("no_room", "never_fits", "undecided", "id_conflict", "in_use", "not_found")
_LIFECYCLE_CODES = (*_EXPECTED_CODES, "quota", "gate_closed", "not_placed", "move_conflict", "changed")


def check_replies(operations: Sequence[Operation], *, lifecycle: bool) -> Iterator[Violation]:
    for operation in operations:
        status = operation.status
        if status is None or status < 300 or status in (429, 503):
            continue
        expected = operation.code in (_LIFECYCLE_CODES if lifecycle else _EXPECTED_CODES)
        expected |= operation.code == "invalid" and "after" in (operation.body or ())  # Its dependency may have gone.
        if not expected or (status == 404 and not _may_be_absent(operation)):
            summary = f"{operation.method} {operation.path} got {status} {operation.code or ''}"
            yield violation(ViolationKind.UNEXPECTED_REPLY, summary.strip(), operation)


def check_progress(operations: Sequence[Operation], healed: int, gave_up: int | None) -> Iterator[Violation]:
    """The workload repeats a call until it is answered, and says when it gives up."""
    after = [operation for operation in operations if operation.invoked > healed and not is_background(operation)]
    for operation in after:
        if is_submission(operation) and operation.code in ("no_room", "never_fits"):
            yield violation(
                ViolationKind.NO_PROGRESS, f"after healing, {operation.replica} refused the free seats", operation
            )
    failed: list[Operation] = []
    while after and (after[-1].in_doubt or after[-1].code == "undecided"):
        failed.append(after.pop())
    if gave_up and len(failed) >= _LEAST_ATTEMPTS:
        first, last = failed[-1], failed[0]
        seconds = (last.completed - first.invoked) / SECOND
        summary = f"after healing, {last.method} {last.path} failed {len(failed)} times in {seconds:.0f} s"
        yield violation(ViolationKind.NO_PROGRESS, summary, first, last)


def _may_be_absent(operation: Operation) -> bool:
    """What is deleted twice is not found the second time, and a request may have gone before it is acted on."""
    if operation.path.startswith("/v1/requests"):
        return operation.method != "DELETE" and not is_submission(operation)
    return operation.method in ("GET", "DELETE") or operation.path.startswith("/v1/hosts/")
