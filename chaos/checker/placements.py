"""The checker's model of placements: when each certainly stood, and when it may have.

A call in doubt may land until its id is next placed or deleted. That moment is bounded by the first call to show it
that began after the doubtful one had ended.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from chaos.checker.evidence import (
    NEVER,
    Document,
    Evidence,
    Timeline,
    Violation,
    ViolationKind,
    earliest,
    end_of,
    is_submission,
    is_wipe,
    target,
    violation,
)
from chaos.checker.inventory import Claims, InventoryModel, Key, claims_of, worst_claim
from chaos.history import Operation


@dataclass(frozen=True, slots=True)
class ObservedPlacement:
    """One uid. It cannot have stood outside `start` to `end`, and it stood throughout `sure_from` to `sure_until`."""

    request: Document
    instances: list[Document]
    start: float
    sure_from: float
    sure_until: float
    end: float
    shown_by: Operation
    ended_by: Operation | None
    claims: Claims
    sightings: list[tuple[Operation, Document]]
    """In the order in which they ended. `instances` and `claims` are as the first one showed them."""


@dataclass(frozen=True, slots=True)
class Phantom:
    """A send in doubt that may have stood from `start` to `end`, on hosts that nobody saw."""

    request: Document
    start: float
    end: float


@dataclass
class Lives:
    placements: list[ObservedPlacement] = field(default_factory=list)
    phantoms: list[Phantom] = field(default_factory=list)
    violations: list[Violation] = field(default_factory=list)


def trace(by_id: dict[str, Evidence], *, fixed: bool = True) -> Lives:
    """Unless they are `fixed`, a request's instances may change."""
    lives = Lives()
    for id, evidence in by_id.items():
        _Id(id, evidence, fixed).add_to(lives)
    return lives


def _serial(document: Document) -> str:
    return repr(document.get("annotations"))


class _Id:
    """The placements of one id, worked out from its calls. It also finds replies that contradict each other."""

    def __init__(self, id: str, evidence: Evidence, fixed: bool) -> None:
        self._id = id
        self._fixed = fixed
        self._evidence = evidence
        self._sightings: dict[str, list[tuple[Operation, Document]]] = defaultdict(list)
        for sighting in sorted(evidence.sightings, key=lambda each: each[0].completed):
            self._sightings[sighting[1]["uid"]].append(sighting)
        self._sends: dict[str, list[Operation]] = defaultdict(list)
        for send in evidence.sends:
            self._sends[_serial(send.body)].append(send)
        self._view_in = {operation.invoked: view for operation, view in evidence.sightings}
        self._seen = Timeline(operation for operation, _ in evidence.sightings)
        self._absent = Timeline(evidence.absences)
        self._wipes = Timeline(filter(is_wipe, evidence.deletes))
        created = Timeline(send for send in evidence.sends if send.status in (201, 202))
        # Each delete, the only uid that it may touch, and the last moment at which it may land.
        self._deletes = [
            (delete, target(delete).query.get("uid"), self._deadline(delete, created))
            for delete in sorted(evidence.deletes, key=lambda each: each.invoked)
        ]

    def add_to(self, lives: Lives) -> None:
        placements = []
        for uid, sightings in self._sightings.items():
            if placement := self._follow(uid, sightings, lives.violations):
                placements.append(placement)
        phantoms = list(self._phantoms())
        spans: list[ObservedPlacement | Phantom] = [*placements, *phantoms]
        for conflict in self._evidence.conflicts:
            rivals = (span for span in spans if span.request != conflict.body)
            if not any(span.start < conflict.completed and conflict.invoked < span.end for span in rivals):
                done = [each for each, _, _ in self._deletes if each.completed < conflict.invoked]
                summary = f"{self._id} was said to stand with other content, when nothing could hold it"
                lives.violations.append(violation(ViolationKind.RESURRECTED, summary, *done[-1:], conflict))
        lives.placements += placements
        lives.phantoms += phantoms

    def _deadline(self, operation: Operation, placed: Timeline) -> float:
        if not operation.in_doubt:
            return operation.completed
        return end_of(earliest(self._wipes.first_after(operation.completed), placed.first_after(operation.completed)))

    def _phantoms(self) -> Iterator[Phantom]:
        for send in self._evidence.sends:
            if not send.in_doubt:
                continue
            end = self._deadline(send, self._seen)
            # If the id was next seen held with no delete between, this send made that placement or none.
            if end == NEVER or any(each.invoked < end and send.invoked < until for each, _, until in self._deletes):
                yield Phantom(send.body, send.invoked, end)

    def _follow(
        self, uid: str, seen: list[tuple[Operation, Document]], found: list[Violation]
    ) -> ObservedPlacement | None:
        first, view = seen[0]
        last = max((operation for operation, _ in seen), key=lambda operation: operation.invoked)
        found += self._changes(seen)
        makers = self._makers(uid, view, first)
        if not makers:
            earlier = self._sends.get(_serial(view), [])[:2]
            summary = f"{self._id} stands as {uid}, but every send of it was refused or placed as another"
            found.append(
                violation(ViolationKind.DOUBLED if earlier else ViolationKind.RESURRECTED, summary, *earlier, first)
            )
            return None
        start = min(maker.invoked for maker in makers)
        removers = [each for each, only, until in self._deletes if only in (None, uid) and until > start]
        gone = earliest(
            self._denial(uid, first.completed),
            self._wipes.first_after(first.completed),
            *(each for each in removers if each.status == 204 and each.invoked > first.completed),
            self._voided(uid, makers),
        )
        sure_until = max(last.invoked, removers[0].invoked if removers else NEVER)
        if gone and gone.completed < last.invoked:
            found.append(self._came_back(uid, makers[0], gone, seen))
            sure_until = min(sure_until, gone.invoked)
        elif gone and gone.completed < sure_until:
            found.append(self._vanished(view, first, gone))
            sure_until = last.invoked
        end = max(end_of(gone), last.completed if end_of(gone) < last.invoked else 0)
        request, instances = makers[0].body, view["instances"]
        claims = claims_of(request, instances)
        return ObservedPlacement(request, instances, start, first.completed, sure_until, end, first, gone, claims, seen)

    def _makers(self, uid: str, view: Document, first: Operation) -> list[Operation]:
        """The sends that may have made this placement."""
        sends = [
            send
            for send in self._sends.get(_serial(view), [])
            if send.invoked < first.completed and (send.in_doubt or send.reply["uid"] == uid)
        ]
        return [send for send in sends if send.status in (201, 202)] or sends

    def _voided(self, uid: str, makers: list[Operation]) -> Operation | None:
        """The call after which nothing that these sends placed can stand."""
        ended = max(maker.completed for maker in makers)
        return earliest(self._wipes.first_after(ended), self._other_holder(uid, ended))

    def _denial(self, uid: str, moment: float) -> Operation | None:
        return earliest(self._absent.first_after(moment), self._other_holder(uid, moment))

    def _other_holder(self, uid: str, moment: float) -> Operation | None:
        while (seen := self._seen.first_after(moment)) and self._view_in[seen.invoked]["uid"] == uid:
            moment = seen.invoked
        return seen

    def _changes(self, seen: list[tuple[Operation, Document]]) -> Iterator[Violation]:
        first, view = seen[0]
        for operation, other in seen:
            if self._fixed and other["instances"] != view["instances"]:
                kind = (
                    ViolationKind.DOUBLED
                    if len(other["instances"]) == len(view["instances"])
                    else ViolationKind.PARTIAL
                )
                yield violation(kind, f"{self._id} was shown with two sets of instances", first, operation)
                return
        created = [operation for operation, _ in seen if operation.status in (201, 202) and is_submission(operation)]
        if len(created) > 1:
            yield violation(
                ViolationKind.DOUBLED, f"two calls were each told that they placed {self._id}", *created[:2]
            )

    def _vanished(self, view: Document, first: Operation, gone: Operation) -> Violation:
        successor = self._view_in.get(gone.invoked)
        if successor and _serial(successor) == _serial(view):
            return violation(ViolationKind.DOUBLED, f"{self._id} was placed twice with no release between", first, gone)
        return violation(
            ViolationKind.LOST, f"{self._id} was placed, and is gone though nobody released it", first, gone
        )

    def _came_back(
        self, uid: str, maker: Operation, gone: Operation, seen: list[tuple[Operation, Document]]
    ) -> Violation:
        late = [operation for operation, _ in seen if operation.invoked > gone.completed]
        stood_before = seen[0][0].completed < gone.invoked
        if gone.method != "DELETE" and stood_before:
            summary = f"a call missed {self._id}, which stood before and after"
            return violation(ViolationKind.STALE_READ, summary, seen[0][0], gone, late[0])
        denial = self._denial(uid, late[-1].invoked)
        if (
            stood_before
            and denial
            and not any(gone.invoked < d.invoked < denial.completed for d, _, _ in self._deletes)
        ):
            summary = f"a call saw {self._id} after its release, and a later one did not"
            return violation(ViolationKind.STALE_READ, summary, maker, gone, late[0], denial)
        summary = f"{self._id} stands after the point at which it was released or replaced"
        return violation(ViolationKind.RESURRECTED, summary, maker, gone, late[0])


@dataclass(frozen=True)
class Moment:
    """One call, and all that may have stood at some time during it."""

    operation: Operation
    placements: list[ObservedPlacement]
    phantoms: list[Phantom]
    inventory: InventoryModel

    def surely_standing(self) -> list[ObservedPlacement]:
        start, end = self.operation.invoked, self.operation.completed
        return [each for each in self.placements if each.sure_from < start and end < each.sure_until]

    def unseen_claim(self, key: Key) -> int:
        return sum(worst_claim(phantom.request, key, self.inventory) for phantom in self.phantoms)


def total_claims(placements: Iterable[ObservedPlacement]) -> Counter[Key]:
    total: dict[Key, int] = defaultdict(int)
    for placement in placements:
        for key, amount in placement.claims.items():
            total[key] += amount
    return Counter(total)


def moments(operations: Iterable[Operation], lives: Lives, inventory: InventoryModel) -> Iterator[Moment]:
    spans: list[ObservedPlacement | Phantom] = [*lives.placements, *lives.phantoms]
    coming = sorted(spans, key=lambda span: -span.start)
    begun: list[ObservedPlacement | Phantom] = []
    for operation in sorted(operations, key=lambda each: each.invoked):
        while coming and coming[-1].start < operation.completed:
            begun.append(coming.pop())
        begun = [span for span in begun if span.end > operation.invoked]
        overlapping = [span for span in begun if span.start < operation.completed]
        yield Moment(
            operation,
            [span for span in overlapping if isinstance(span, ObservedPlacement)],
            [span for span in overlapping if isinstance(span, Phantom)],
            inventory,
        )
