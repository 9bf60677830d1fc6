"""Decide from a soak's samples whether the replicas' memory and ZooKeeper's node count level off."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from chaos.checker.evidence import Violation, ViolationKind, is_background
from chaos.history import SECOND, History, Operation, Sample

SPANS = 6
LEAST_MINUTES = 15
"""The journal is kept for five minutes or more, and the store must grow until it is first trimmed."""
_MEMORY_TOLERANCE = 0.05
_NODES_TOLERANCE = 0.25
_NODES_BASELINE_SPANS = 4  # Against these, steady growth shows as up to 50%.


@dataclass(frozen=True)
class Level:
    """A quantity that must not grow without end. Its peak in the last span is compared with an earlier one."""

    name: str
    points: list[tuple[int, float]]
    baseline_spans: int
    """The earlier peak is that of this many spans from the start."""
    tolerance: float

    @property
    def peaks(self) -> list[float | None]:
        """In each of the run's equal spans."""
        end = max(at for at, _ in self.points)
        spans = ((end * number / SPANS, end * (number + 1) / SPANS) for number in range(SPANS))
        return [max((value for at, value in self.points if low < at <= high), default=None) for low, high in spans]

    @property
    def growth(self) -> float:
        *_, last = peaks = self.peaks
        baseline = max(filter(None, peaks[: self.baseline_spans]), default=None)
        return last / baseline - 1 if last and baseline else 0.0

    @property
    def is_level(self) -> bool:
        return self.growth <= self.tolerance


def samples_of(history: History) -> list[Sample]:
    """Those from before the final reads and releases."""
    healed = history.phases().get("healed")
    return [each for each in history.all(Sample) if healed is None or each.at <= healed]


def levels(history: History) -> list[Level]:
    samples = samples_of(history)
    # The largest, since a replica rightly grows when it becomes the coordinator.
    memory = [(each.at, max(each.memory.values()) / 2**20) for each in samples if each.memory]
    nodes = [(each.at, float(each.nodes)) for each in samples if each.nodes]
    found = [Level("The largest replica's MiB", memory, SPANS - 1, _MEMORY_TOLERANCE)] if memory else []
    if nodes:  # Most nodes are the journal's, which rightly grows with the rate of writes.
        tolerance = max(_NODES_TOLERANCE, _speed_up(history, nodes[-1][0]) - 1)
        found.append(Level("ZooKeeper's node count", nodes, _NODES_BASELINE_SPANS, tolerance))
    return found


def _speed_up(history: History, end: int) -> float:
    """The writes in the busiest later span, as a multiple of those in the busiest of the baseline. At least 1."""
    writes = (each for each in history.all(Operation) if each.status in (201, 202, 204) and not is_background(each))
    counts = Counter(each.completed * SPANS // (end + 1) for each in writes)
    baseline = max(counts[span] for span in range(_NODES_BASELINE_SPANS))
    return max(baseline, *(counts[span] for span in range(SPANS))) / baseline if baseline else 1.0


def is_judged(history: History) -> bool:
    """Only a soak leaves its replicas running for long enough that their memory can be compared."""
    long_enough = any(each.at >= LEAST_MINUTES * 60 * SECOND for each in samples_of(history))
    return long_enough and history.settings.get("scenario") == "soak"


def check(history: History) -> Iterator[Violation]:
    for level in levels(history) if is_judged(history) else ():
        if not level.is_level:
            summary = f"{level.name} does not level off: it grew by {level.growth:.1%}, to {level.peaks[-1]:,.0f}"
            yield Violation(ViolationKind.UNBOUNDED_GROWTH, summary, (), level.points[-1][0])
