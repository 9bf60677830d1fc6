"""All placements of a history, ready to be asked what stood during a call."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from chaos.checker.counters import Key, worst_claim
from chaos.checker.inventory import Inventory
from chaos.checker.lives import Lives, Phantom, Placement
from chaos.history import Operation


@dataclass(frozen=True)
class Moment:
    """One call, and all that may have stood at some time during it."""

    operation: Operation
    placements: list[Placement]
    phantoms: list[Phantom]
    inventory: Inventory

    def surely_standing(self) -> list[Placement]:
        start, end = self.operation.invoked, self.operation.completed
        return [each for each in self.placements if each.sure_from < start and end < each.sure_until]

    def unseen_claim(self, key: Key) -> int:
        return sum(worst_claim(phantom.request, key, self.inventory) for phantom in self.phantoms)


def total_claims(placements: Iterable[Placement]) -> Counter[Key]:
    total: dict[Key, int] = defaultdict(int)
    for placement in placements:
        for key, amount in placement.claims.items():
            total[key] += amount
    return Counter(total)


def moments(operations: Iterable[Operation], lives: Lives, inventory: Inventory) -> Iterator[Moment]:
    spans: list[Placement | Phantom] = [*lives.placements, *lives.phantoms]
    coming = sorted(spans, key=lambda span: -span.start)
    begun: list[Placement | Phantom] = []
    for operation in sorted(operations, key=lambda each: each.invoked):
        while coming and coming[-1].start < operation.completed:
            begun.append(coming.pop())
        begun = [span for span in begun if span.end > operation.invoked]
        overlapping = [span for span in begun if span.start < operation.completed]
        yield Moment(
            operation,
            [span for span in overlapping if isinstance(span, Placement)],
            [span for span in overlapping if isinstance(span, Phantom)],
            inventory,
        )
