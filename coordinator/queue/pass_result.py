"""What one pass over the queue has decided."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

from coordinator.queue.rematch import Start
from coordinator.queue.reservations import Reservations
from coordinator.queue.waiters import EquivalenceClass
from scheduler.model.errors import Refusal
from scheduler.model.requests import RequestRecord
from scheduler.placement.place import PlacementResult


@dataclass
class PassResult:
    starts: list[Start] = field(default_factory=list)
    started: dict[EquivalenceClass, int] = field(default_factory=dict)
    """How many waiters of each equivalence class are among the starts."""
    victims: list[RequestRecord] = field(default_factory=list)
    refusals: dict[EquivalenceClass, Refusal] = field(default_factory=dict)
    """Of the equivalence classes that were put to sleep."""
    open: dict[EquivalenceClass, PlacementResult] = field(default_factory=dict)
    """Those among them that take a search."""
    errors: dict[EquivalenceClass, Exception] = field(default_factory=dict)
    """Those among them whose try raised."""
    reservations: Reservations = field(default_factory=Reservations)
    vacated: list[str] = field(default_factory=list)
    """Hosts that starts were moved away from, which those who were refused before may be able to use."""
    unfinished: bool = False
    cut_short: bool = False
    """Whether it stopped before every waiter had had its turn to lead, though backfill may have tried them."""
    exhausted: bool = False
    """Whether it is unfinished for lack of time or tries."""
    hurried: bool = False
    """Whether it left a follower without a reservation, for the next pass to make."""
    reviewed: bool = False
    """Whether it got as far as the reservations."""

    def add(self, start: Start) -> None:
        eq_class = start.equivalence_class
        self.starts.append(start)
        self.started[eq_class] = self.started.get(eq_class, 0) + 1
        self.victims += start.victims
        self.refusals.pop(eq_class, None)
        self.open.pop(eq_class, None)

    def has_started(self, key: str) -> bool:
        return any(each.waiter.spec.key == key for each in self.starts)

    def has_more(self, eq_class: EquivalenceClass) -> bool:
        return self.started.get(eq_class, 0) < len(eq_class.waiters)

    def next_of(self, eq_class: EquivalenceClass) -> RequestRecord:
        return eq_class.waiters[self.started.get(eq_class, 0)]

    def rest_of(self, eq_class: EquivalenceClass) -> Iterator[RequestRecord]:
        return itertools.islice(eq_class.waiters, self.started.get(eq_class, 0), None)
