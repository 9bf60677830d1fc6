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

from chaos.checker import Judgement, Verdict, growth
from chaos.history import SECOND, Fault, History, Operation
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
    injected: int
    took_effect: int
    recoveries: list[float]
    stalls: list[float]

    @property
    def cells(self) -> tuple[str, ...]:
        recovery = (statistics.median(self.recoveries), max(self.recoveries)) if self.recoveries else (None, None)
        times = (*recovery, max(self.stalls, default=None))
        return self.name, str(self.injected), str(self.took_effect), *map(shown_seconds, times)


FAULT_COLUMNS = ("Fault", "Injected", "Took effect", "Median recovery", "Worst recovery", "Longest stall")


def shown_seconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds:.1f} s"


LEVEL_COLUMNS = (
    "",
    *(f"Peak in part {number}" for number in range(1, growth.SPANS + 1)),
    "Growth",
    "Limit",
    "Result",
)


def _level_cells(level: growth.Level, judged: bool) -> tuple[str, ...]:
    peaks = ("-" if peak is None else f"{peak:,.0f}" for peak in level.peaks)
    result = "not judged" if not judged else "level" if level.is_level else "growing"
    return level.name, *peaks, f"{level.growth:+.1%}", f"{level.tolerance:.0%}", result


Series = dict[str, list[tuple[int, float]]]
"""Lines of a chart, by name."""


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
        self.memory: Series = {}
        self.nodes: Series = {}
        for sample in growth.samples_of(history):
            for name, size in sample.memory.items():
                self.memory.setdefault(name, []).append((sample.at, size / 2**20))
            if sample.nodes:
                self.nodes.setdefault("nodes", []).append((sample.at, sample.nodes))
        self.levels = [_level_cells(level, growth.is_judged(history)) for level in growth.levels(history)]

    def stall_seconds(self, fault: Fault) -> float:
        """The longest time without a placement or a release, from the fault's start to the first after recovery."""
        first = bisect.bisect(self._writes, fault.started)
        last = bisect.bisect(self._writes, fault.recovered or fault.ended)
        moments = [fault.started, *self._writes[first : last + 1], *[self.end] * (last == len(self._writes))]
        return max((after - before for before, after in itertools.pairwise(moments)), default=0) / SECOND

    def fault_kinds(self) -> list[FaultKind]:
        kinds = []
        for name in sorted({fault.kind for fault in self.faults}):
            injected = [fault for fault in self.faults if fault.kind == name]
            effective = [fault for fault in injected if fault.took_effect]
            recoveries = [seconds for fault in effective if (seconds := recovery_seconds(fault)) is not None]
            kinds.append(
                FaultKind(name, len(injected), len(effective), recoveries, list(map(self.stall_seconds, effective)))
            )
        return kinds


_VIOLATIONS_SHOWN = 3
_STYLES = {Verdict.VALID: "bold green", Verdict.INVALID: "bold red", Verdict.UNKNOWN: "bold yellow"}


def summarize(history: History, judgement: Judgement, console: Console) -> None:
    def say(line: str = "", style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    figures = Figures(history)
    if figures.faults:
        say()
        titles = [title.replace(" ", "\n") for title in FAULT_COLUMNS]
        console.print(_table(titles, [kind.cells for kind in figures.fault_kinds()]))
    if figures.levels and history.settings.get("scenario") == "soak":
        say()
        console.print(_table(["", *(cells[0] for cells in figures.levels)], _transposed(figures.levels)))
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


def _transposed(levels: Sequence[Sequence[str]]) -> list[tuple[str, ...]]:
    """So that it fits a narrow terminal."""
    return list(zip(LEVEL_COLUMNS, *levels, strict=True))[1:]


def _table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(titles[0], no_wrap=True)
    for title in titles[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
