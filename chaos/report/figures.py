"""The numbers in a report, and their summary in the terminal.

A history is a user's file, so nothing in it is taken as markup or a control code.
"""

import bisect
import itertools
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from rich.console import Console
from rich.table import Table
from rich.text import Text

from chaos.checker import Judgement, Verdict
from chaos.history import SECOND, Fault, History, Operation, Sample
from ringyard.cli.output import printable


class Outcome(StrEnum):
    PLACED = "placed"
    RELEASED = "released"
    REFUSED = "refused"
    OTHER = "other answers"
    IN_DOUBT = "in doubt"


def outcome_of(operation: Operation) -> Outcome:
    if operation.in_doubt:
        return Outcome.IN_DOUBT
    if operation.path.startswith("/v1/requests") and "dry_run" not in operation.path:
        return {201: Outcome.PLACED, 204: Outcome.RELEASED, 409: Outcome.REFUSED}.get(
            operation.status or 0, Outcome.OTHER
        )
    return Outcome.OTHER


def clock(moment: float, digits: int = 1) -> str:
    minutes, seconds = divmod(round(moment / SECOND, digits), 60)
    return f"{minutes:.0f}:{seconds:0{digits + 3 if digits else 2}.{digits}f}"


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]


def milliseconds(operation: Operation) -> float:
    return (operation.completed - operation.invoked) * 1000 / SECOND


def recovery_seconds(fault: Fault) -> float | None:
    return None if fault.recovered is None else (fault.recovered - (fault.healed or fault.ended)) / SECOND


def subject_of(fault: Fault) -> str:
    return ", ".join(filter(None, (fault.target, fault.detail)))


def answer_of(operation: Operation) -> str:
    if operation.status is None:
        return "no reply"
    reply = operation.reply if isinstance(operation.reply, dict) else {}
    words = [str(operation.status), operation.code or ""]
    if isinstance(instances := reply.get("instances"), list):
        hosts = dict.fromkeys(str(each.get("host")) for each in instances if isinstance(each, dict))
        words += [f"uid {reply.get('uid')}", f"on {', '.join(hosts)}"]
    return " ".join(str(word) for word in words if word)


def call_of(operation: Operation) -> str:
    id = operation.body.get("id") if isinstance(operation.body, dict) else None
    return f"{operation.method} {operation.path}" + (f" {id}" if id else "")


@dataclass(frozen=True)
class FaultKind:
    name: str
    struck: int
    took_effect: int
    recoveries: list[float]
    stalls: list[float]

    @property
    def cells(self) -> tuple[str, ...]:
        recovery = (statistics.median(self.recoveries), max(self.recoveries)) if self.recoveries else (None, None)
        times = (*recovery, max(self.stalls, default=None))
        return self.name, str(self.struck), str(self.took_effect), *map(shown_seconds, times)


FAULT_COLUMNS = ("Fault", "Struck", "Took effect", "Median recovery", "Worst recovery", "Longest stall")


def shown_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.1f} s"


_SPANS = 6
_LEVEL_GROWTH = 0.05
LEVEL_COLUMNS = ("Peak in each sixth", *(f"{number}/{_SPANS}" for number in range(1, _SPANS + 1)), "Last sixth")


@dataclass(frozen=True)
class Level:
    """Something that must not grow without end: a replica's memory, or ZooKeeper's node count."""

    name: str
    points: list[tuple[int, float]]
    end: int

    @property
    def peaks(self) -> list[float | None]:
        """In each of equal spans of the run."""
        spans = ((self.end * number / _SPANS, self.end * (number + 1) / _SPANS) for number in range(_SPANS))
        return [max((value for at, value in self.points if low < at <= high), default=None) for low, high in spans]

    @property
    def trend(self) -> str:
        """The last peak against the highest before it."""
        *earlier, last = self.peaks
        if not (last and any(earlier)):
            return "-"
        growth = last / max(filter(None, earlier)) - 1
        return f"{'level' if growth <= _LEVEL_GROWTH else 'growing'}, {growth:+.1%}"

    @property
    def cells(self) -> tuple[str, ...]:
        return self.name, *("-" if peak is None else f"{peak:,.0f}" for peak in self.peaks), self.trend


class Figures:
    def __init__(self, history: History) -> None:
        self.operations = history.all(Operation)
        self.faults = sorted(history.all(Fault), key=lambda fault: fault.started)
        self.outcomes = Counter(map(outcome_of, self.operations))
        self.latencies = [milliseconds(each) for each in self.operations if not each.in_doubt]
        ends = [*(each.completed for each in self.operations), *(fault.ended for fault in self.faults)]
        self.end = max([SECOND, *ends])
        writes = (each for each in self.operations if outcome_of(each) in (Outcome.PLACED, Outcome.RELEASED))
        self._writes = sorted(each.completed for each in writes)
        healed = history.phases().get("healed", self.end)
        samples = [each for each in history.all(Sample) if each.at <= healed]
        end = max([SECOND, *(each.at for each in samples)])
        self.memory = [
            Level(
                f"{name}, MiB", [(each.at, each.memory[name] / 2**20) for each in samples if name in each.memory], end
            )
            for name in sorted({name for each in samples for name in each.memory})
        ]
        counts: list[tuple[int, float]] = [(each.at, each.nodes) for each in samples if each.nodes]
        self.nodes = [Level("ZooKeeper's nodes", counts, end)] if counts else []

    def stall_seconds(self, fault: Fault) -> float:
        """The longest time without a placement or a release, from the fault's start to the first after recovery."""
        first = bisect.bisect(self._writes, fault.started)
        last = bisect.bisect(self._writes, fault.recovered or fault.ended)
        moments = [fault.started, *self._writes[first : last + 1], *[self.end] * (last == len(self._writes))]
        return max((after - before for before, after in itertools.pairwise(moments)), default=0) / SECOND

    def fault_kinds(self) -> list[FaultKind]:
        kinds = []
        for name in sorted({fault.kind for fault in self.faults}):
            struck = [fault for fault in self.faults if fault.kind == name]
            felt = [fault for fault in struck if fault.took_effect]
            recoveries = [seconds for fault in felt if (seconds := recovery_seconds(fault)) is not None]
            kinds.append(FaultKind(name, len(struck), len(felt), recoveries, list(map(self.stall_seconds, felt))))
        return kinds


_VIOLATIONS_SHOWN = 3
_LEAST_FOR_LEVELS = 300 * SECOND  # The journal is kept this long, so until then the store must grow.
_STYLES = {Verdict.VALID: "bold green", Verdict.INVALID: "bold red", Verdict.UNKNOWN: "bold yellow"}


def summarize(history: History, judgement: Judgement, console: Console) -> None:
    def say(line: str = "", style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    figures = Figures(history)
    if figures.faults:
        say()
        console.print(_table([title.replace(" ", "\n") for title in FAULT_COLUMNS], figures.fault_kinds()))
    if figures.memory and figures.end >= _LEAST_FOR_LEVELS:
        say()
        console.print(_table(LEVEL_COLUMNS, figures.memory + figures.nodes))
    say()
    outcomes = ", ".join(f"{figures.outcomes[each]:,} {each}" for each in Outcome)
    say(f"{len(figures.operations):,} calls in {clock(figures.end, 0)}: {outcomes}")
    if figures.latencies:
        median, tail = (percentile(figures.latencies, share) for share in (0.5, 0.99))
        say(f"Answers took {median:,.0f} ms at the median, and {tail:,.0f} ms at the 99th percentile")
    say(f"Faults that took effect: {sum(fault.took_effect for fault in figures.faults)} of {len(figures.faults)}")
    for violation in judgement.violations[:_VIOLATIONS_SHOWN]:
        say()
        say(f"{violation.kind}: {violation.summary}", "red")
        for each in violation.proof:
            span = f"{clock(each.invoked, 3)} to {clock(each.completed, 3)}"
            say(f"  {span}  {each.client} via {each.replica}  {call_of(each)} -> {answer_of(each)}")
    say()
    kinds = Counter(violation.kind for violation in judgement.violations)
    tally = f" ({', '.join(f'{count} {kind}' for kind, count in kinds.items())})" if kinds else ""
    say(f"Verdict: {judgement.verdict}{tally}", _STYLES[judgement.verdict])
    for doubt in judgement.doubts:
        say(f"  {doubt}")


def _table(titles: Sequence[str], rows: Sequence[FaultKind | Level]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(titles[0], no_wrap=True)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row.cells))
    return table
