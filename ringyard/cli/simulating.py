"""`ringyard replay --simulate`. Imported only when asked for, as it loads the scheduler."""

from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from ringyard.cli import output, wording
from ringyard.cli.options import Format
from ringyard.replay.report import refusals_text
from ringyard.replay.simulation.plot import plot
from ringyard.replay.simulation.policies import POLICIES
from ringyard.replay.simulation.run import Summary, simulate
from ringyard.replay.simulation.workload import Workload
from scheduler.errors import Invalid
from scheduler.names import shown


def check_options(strategy: str, picture: Path | None) -> None:
    """Before a long run, not after it."""
    if strategy not in POLICIES:
        raise Invalid(f"--strategy: {shown(strategy)} is not a strategy; use {', '.join(POLICIES)}")
    if picture and picture.suffix.lower() != ".svg":
        raise Invalid(f"--plot: the picture is SVG, so name a file that ends in .svg, not {shown(picture.name)}")
    if picture and not picture.parent.is_dir():
        raise Invalid(f"--plot: there is no folder {picture.parent}")


def report_on(workload: Workload, shards: int, strategy: str, picture: Path | None, form: Format) -> None:
    with output.progress("Simulating", len(workload.arrivals)) as advance:
        result = simulate(workload, shards, POLICIES[strategy], advance)
    if form is Format.JSON:
        output.print_json({"strategy": strategy, **asdict(result.summary), "notes": workload.notes})
    else:
        _show(result.summary, strategy, workload.notes)
    if picture:
        title = f"{strategy} on {wording.counted(len(workload.hosts), 'host')} in {wording.counted(shards, 'shard')}"
        try:
            picture.write_text(plot(result, title), encoding="utf-8")
        except OSError as error:
            raise Invalid(f"--plot: cannot write {picture}: {error.strerror}") from None


def _show(summary: Summary, strategy: str, notes: list[str]) -> None:
    figures = {
        "Strategy": strategy,
        "Hosts": f"{summary.hosts:,} in {wording.counted(summary.shards, 'shard')}",
        "Most in use": f"{summary.peak_hosts_in_use:,}",
        "Requests": f"{summary.requests:,}, over {span_text(summary.seconds)}",
        "Placed": f"{summary.placed:,}",
        "Refused": refusals_text(summary.refusals),
        "Kicks": f"{summary.kicks:,}",
        "Escalations": f"{summary.escalations:,}",
    }
    if first := summary.first_refusal:
        figures["First refusal"] = f"{first.id}, after {span_text(first.seconds)}: {first.detail}"
    for name, figure in figures.items():
        output.say(f"{name:<15}{figure}")
    output.say()
    rows = []
    for name in wording.in_usual_order(summary.allocation):
        share = summary.allocation[name]
        percents = [
            "" if each is None else f"{each:.2f}%" for each in (share.peak, share.final, share.at_first_refusal)
        ]
        rows.append([name, wording.amount_text(name, share.capacity), *percents])
    output.print_table(["RESOURCE", "CAPACITY", "PEAK", "FINAL", "AT FIRST REFUSAL"], rows)
    if notes:
        output.say()
    for note in notes:
        output.say(note)


def span_text(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
