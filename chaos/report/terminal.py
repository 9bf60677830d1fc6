"""The summary in the terminal. A history is a user's file, so nothing in it is taken as markup or a control code."""

from collections import Counter

from rich.console import Console
from rich.table import Table
from rich.text import Text

from chaos.checker import Judgement, Verdict
from chaos.history import History
from chaos.report.figures import FAULT_COLUMNS, Figures, Outcome, answer_of, call_of, clock, percentile
from ringyard.cli.output import printable

_VIOLATIONS_SHOWN = 3
_STYLES = {Verdict.VALID: "bold green", Verdict.INVALID: "bold red", Verdict.UNKNOWN: "bold yellow"}


def summarize(history: History, judgement: Judgement, console: Console) -> None:
    def say(line: str = "", style: str = "") -> None:
        console.print(Text(printable(line), style), soft_wrap=True)

    figures = Figures(history)
    if figures.faults:
        say()
        console.print(_fault_table(figures))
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


def _fault_table(figures: Figures) -> Table:
    table = Table(box=None, pad_edge=False)
    table.add_column(FAULT_COLUMNS[0], no_wrap=True)
    for title in FAULT_COLUMNS[1:]:
        table.add_column(title.replace(" ", "\n"), justify="right")
    for kind in figures.fault_kinds():
        table.add_row(*(Text(printable(cell)) for cell in kind.cells))
    return table
