"""The checker's inputs and outputs: operations sorted by id, and verdicts.

No two tenants may use the same id. A history has two halves, plain and lifecycle, that share no host, pool or tenant.

Plain requests stay as they were placed, so much is certain about them. In the lifecycle workload they wait, change
and end.
"""

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from msgspec import structs

from chaos.history import Operation

Document = dict[str, Any]

NEVER = math.inf
REFUSALS = ("no_room", "never_fits", "undecided", "quota", "gate_closed")
ORDERED = "ordered"
"""The resource of the requests whose order is judged."""
_LIFECYCLE_RESOURCES = frozenset(("slot", "port", "guaranteed", ORDERED))


@dataclass(frozen=True, slots=True)
class Target:
    """What a path names: `/v1/COLLECTION/NAME/ACTION?QUERY`."""

    collection: str
    name: str
    action: str
    query: Mapping[str, str]


def target(operation: Operation) -> Target:
    return _parse_target(operation.path)


@functools.lru_cache(maxsize=4096)  # Every check asks again.
def _parse_target(text: str) -> Target:
    path, _, query = text.partition("?")
    collection, name, action, *_ = (*path.split("/")[2:], "", "", "")
    return Target(collection, name, action, dict(pair.partition("=")[::2] for pair in query.split("&") if pair))


def is_submission(operation: Operation) -> bool:
    """Dry runs included."""
    return operation.method == "POST" and operation.path.partition("?")[0] == "/v1/requests"


def is_heartbeat(operation: Operation) -> bool:
    return operation.path.endswith("/heartbeat")


def is_stream(operation: Operation) -> bool:
    return operation.path.startswith("/v1/events")


def is_background(operation: Operation) -> bool:
    """Such calls go on beside all others, to the end of a run."""
    return is_heartbeat(operation) or is_stream(operation)


def is_wipe(operation: Operation) -> bool:
    """An acknowledged delete of an id, whoever held it."""
    return operation.status == 204 and "uid=" not in operation.path


def is_dry_run(operation: Operation) -> bool:
    return "dry_run=true" in operation.path


def is_whole_list(operation: Operation) -> bool:
    named = target(operation)
    unfiltered = not named.name and named.query.keys() <= {"limit"}
    return unfiltered and operation.status == 200 and operation.reply["next"] is None


class Timeline:
    """Operations, to be asked which one is the first to run wholly after some moment."""

    def __init__(self, operations: Iterable[Operation]) -> None:
        self._by_start = sorted(operations, key=lambda operation: operation.invoked)
        self._starts = [operation.invoked for operation in self._by_start]
        self._first_done = self._by_start[:]
        for index in reversed(range(len(self._by_start) - 1)):
            if self._first_done[index + 1].completed < self._first_done[index].completed:
                self._first_done[index] = self._first_done[index + 1]

    def first_after(self, moment: float) -> Operation | None:
        index = bisect.bisect(self._starts, moment)
        return self._first_done[index] if index < len(self._starts) else None

    def begun_between(self, start: float, end: float) -> list[Operation]:
        return self._by_start[bisect.bisect(self._starts, start) : bisect.bisect(self._starts, end)]


def earliest(*operations: Operation | None) -> Operation | None:
    return min(filter(None, operations), key=lambda operation: operation.completed, default=None)


def end_of(operation: Operation | None) -> float:
    return operation.completed if operation else NEVER


@dataclass
class Evidence:
    """All that was said about one id."""

    sends: list[Operation] = field(default_factory=list)
    """Submissions that placed it, or may have."""
    deletes: list[Operation] = field(default_factory=list)
    sightings: list[tuple[Operation, Document]] = field(default_factory=list)
    absences: list[Operation] = field(default_factory=list)
    """Reads and refusals that found nobody holding the id."""
    conflicts: list[Operation] = field(default_factory=list)
    actions: list[Operation] = field(default_factory=list)
    """Renewals, resizes, edits and stages of moves that took effect, or may have."""


def gather(operations: Sequence[Operation]) -> dict[str, Evidence]:
    by_id: dict[str, Evidence] = defaultdict(Evidence)
    lists = []
    for operation in operations:
        named = target(operation)
        if named.collection not in ("requests", "queue") or is_dry_run(operation):
            continue
        if named.action or operation.method == "PATCH":
            _add_action(by_id[named.name], operation)
        elif operation.method == "POST":
            _add_submission(by_id[operation.body["id"]], operation)
        elif operation.method == "DELETE":
            if operation.status == 204 or operation.in_doubt:
                by_id[named.name].deletes.append(operation)
        elif operation.status == 404:
            by_id[named.name].absences.append(operation)
        elif operation.status == 200:
            for view in [operation.reply] if named.name else operation.reply["items"]:
                by_id[view["id"]].sightings.append((operation, view))
            if named.collection == "requests" and is_whole_list(operation):
                lists.append(operation)
    _add_absences(by_id.values(), Timeline(lists))
    return by_id


def _add_action(evidence: Evidence, operation: Operation) -> None:
    if operation.status in (200, 201):
        evidence.sightings.append((operation, operation.reply))
    if operation.status in (200, 201) or operation.in_doubt:
        evidence.actions.append(operation)


def _add_submission(evidence: Evidence, operation: Operation) -> None:
    if operation.status in (200, 201, 202):
        evidence.sends.append(operation)
        evidence.sightings.append((operation, operation.reply))
    elif operation.in_doubt:
        evidence.sends.append(operation)
    elif operation.code in REFUSALS:
        evidence.absences.append(operation)
    elif operation.code == "id_conflict":
        evidence.conflicts.append(operation)


def _add_absences(all_evidence: Iterable[Evidence], lists: Timeline) -> None:
    for evidence in all_evidence:
        if not evidence.sends:
            continue
        # Once an id is deleted for good, its absence from later lists is no news.
        last = max(evidence.sends + evidence.deletes, key=lambda operation: operation.completed)
        until = last.completed if is_wipe(last) else NEVER
        listed = {operation.invoked for operation, _ in evidence.sightings}
        since = min(send.invoked for send in evidence.sends)
        evidence.absences += [each for each in lists.begun_between(since, until) if each.invoked not in listed]


def split(operations: Sequence[Operation]) -> tuple[list[Operation], list[Operation]]:
    """The plain half, and the lifecycle workload. A list is in both, each time with that half's items."""
    plain: list[Operation] = []
    lifecycle: list[Operation] = []
    names = {each["name"] for operation in operations for each in _described(operation) if is_lifecycle(each)}
    for operation in operations:
        named = target(operation)
        if named.collection not in ("requests", "hosts", "pools"):
            lifecycle.append(operation)
        elif named.name or operation.method != "GET":
            (lifecycle if _is_lifecycle_call(operation, names) else plain).append(operation)
        elif operation.status == 200:
            for half in plain, lifecycle:
                items = [each for each in operation.reply["items"] if is_lifecycle(each) == (half is lifecycle)]
                half.append(structs.replace(operation, reply=operation.reply | {"items": items}))
        else:
            plain.append(operation)
    return plain, lifecycle


def is_lifecycle(document: Mapping[str, Any]) -> bool:
    """A request is told by its tenant, and a host or a pool by its resources."""
    if "name" not in document:
        return bool(document.get("tenant", "default") != "default")
    return not _LIFECYCLE_RESOURCES.isdisjoint(document.get("capacity") or document.get("resources", ()))


def _described(operation: Operation) -> list[Document]:
    """The hosts of an import, or the pool of a PUT."""
    if operation.method == "PUT" and operation.path.startswith("/v1/pools/"):
        return [operation.body | {"name": target(operation).name}]
    return operation.body["hosts"] if (operation.method, operation.path) == ("POST", "/v1/hosts") else []


def _is_lifecycle_call(operation: Operation, names: set[str]) -> bool:
    named = target(operation)
    if named.collection == "requests":
        return is_lifecycle(named.query if named.name else operation.body)
    return named.name in names if named.name else any(map(is_lifecycle, _described(operation)))


class Verdict(StrEnum):
    VALID = "valid"
    INVALID = "invalid"
    UNKNOWN = "unknown"


class ViolationKind(StrEnum):
    OVERBOOKED = "overbooked"
    LOST = "lost"
    DOUBLED = "doubled"
    PARTIAL = "partial"
    RESURRECTED = "resurrected"
    BROKEN_CONSTRAINT = "broken-constraint"
    OVER_QUOTA = "over-quota"
    BROKEN_POLICY = "broken-policy"
    BROKEN_RESERVATION = "broken-reservation"
    BROKEN_GUARANTEE = "broken-guarantee"
    OUT_OF_ORDER = "out-of-order"
    WRONGLY_EVICTED = "wrongly-evicted"
    ENDED_EARLY = "ended-early"
    LOST_WAKE_UP = "lost-wake-up"
    OVERDUE = "overdue"
    WRONGLY_LOST_HOST = "wrongly-lost-host"
    BROKEN_STREAM = "broken-stream"
    FAILED_AUDIT = "failed-audit"
    WRONG_HISTORY = "wrong-history"
    STALE_READ = "stale-read"
    FALSE_REFUSAL = "false-refusal"
    LEAK = "leak"
    NO_PROGRESS = "no-progress"
    UNEXPECTED_REPLY = "unexpected-reply"
    LOGGED_ERROR = "logged-error"
    UNBOUNDED_GROWTH = "unbounded-growth"


@dataclass(frozen=True)
class Violation:
    kind: ViolationKind
    summary: str
    proof: tuple[Operation, ...]
    """The few operations that show it, in the order in which they began."""
    found_at: int = 0
    """For one that no operation shows."""

    @property
    def at(self) -> int:
        return max((operation.completed for operation in self.proof), default=self.found_at)


def violation(kind: ViolationKind, summary: str, *proof: Operation | None) -> Violation:
    distinct = {operation.invoked: operation for operation in proof if operation}
    return Violation(kind, summary, tuple(distinct[invoked] for invoked in sorted(distinct)))


@dataclass(frozen=True)
class Judgement:
    violations: list[Violation] = field(default_factory=list)
    """The earliest first."""
    doubts: list[str] = field(default_factory=list)
    """Why a history without violations still proves nothing."""

    @property
    def verdict(self) -> Verdict:
        return Verdict.INVALID if self.violations else Verdict.UNKNOWN if self.doubts else Verdict.VALID
