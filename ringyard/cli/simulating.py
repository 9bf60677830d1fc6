"""`ringyard replay --simulate`, on traces and on SWF logs.

This module loads the scheduler, so it is imported only when asked for.
"""

from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from ringyard.cli import output
from ringyard.cli.options import Format
from ringyard.replay.report import refusals_text
from ringyard.replay.simulation.cluster import POLICIES
from ringyard.replay.simulation.plot import plot
from ringyard.replay.simulation.queueing import ORDERS, QueueSummary, start_times, summarize
from ringyard.replay.simulation.run import Summary, TraceWorkload, simulate
from ringyard.replay.swf import read_swf
from scheduler.model.errors import Invalid
from scheduler.model.names import shown


def check_options(strategy: str, picture: Path | None) -> None:
    """Before a long run, not after it."""
    if strategy not in POLICIES:
        raise Invalid(f"--strategy: {shown(strategy)} is not a strategy; use {', '.join(POLICIES)}")
    if picture and picture.suffix.lower() != ".svg":
        raise Invalid(f"--plot: the picture is SVG, so name a file that ends in .svg, not {shown(picture.name)}")
    if picture and not picture.parent.is_dir():
        raise Invalid(f"--plot: there is no folder {picture.parent}")


def report_on(workload: TraceWorkload, shards: int, strategy: str, picture: Path | None, form: Format) -> None:
    with output.progress("Simulating", len(workload.arrivals)) as advance:
        result = simulate(workload, shards, POLICIES[strategy], advance)
    if form is Format.JSON:
        output.print_json({"strategy": strategy, **asdict(result.summary), "notes": workload.notes})
    else:
        _show(result.summary, strategy, workload.notes)
    if picture:
        title = f"{strategy} on {output.counted(len(workload.hosts), 'host')} in {output.counted(shards, 'shard')}"
        try:
            picture.write_text(plot(result, title), encoding="utf-8")
        except OSError as error:
            raise Invalid(f"--plot: cannot write {picture}: {error.strerror}") from None


def _show(summary: Summary, strategy: str, notes: list[str]) -> None:
    figures = {
        "Strategy": strategy,
        "Hosts": f"{summary.hosts:,} in {output.counted(summary.shards, 'shard')}",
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
    for name in output.in_usual_order(summary.allocation):
        share = summary.allocation[name]
        percents = [
            "" if each is None else f"{each:.2f}%" for each in (share.peak, share.final, share.at_first_refusal)
        ]
        rows.append([name, output.amount_text(name, share.capacity), *percents])
    output.print_table(["RESOURCE", "CAPACITY", "PEAK", "FINAL", "AT FIRST REFUSAL"], rows)
    if notes:
        output.say()
    for note in notes:
        output.say(note)


def span_text(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


_LEAST_LOAD, _MOST_LOAD = 0.01, 100


def report_on_queues(files: Sequence[Path], order: str, processors: int | None, load: float, form: Format) -> None:
    if order not in ORDERS:
        raise Invalid(f"--order: {shown(order)} is not an order of the queue; use {' or '.join(ORDERS)}")
    if not _LEAST_LOAD <= load <= _MOST_LOAD:
        raise Invalid(f"--load: must be from {_LEAST_LOAD} to {_MOST_LOAD}")
    if len(files) > 1:
        raise Invalid(f"an SWF log is one file, and {len(files)} were given")
    log = read_swf(files[0], processors).at_load(load)
    with output.progress("Simulating", len(log.jobs)) as advance:
        summary = summarize(log, start_times(log, ORDERS[order], advance))
    if form is Format.JSON:
        output.print_json({"order": order, "load": load, **asdict(summary), "notes": log.notes})
        return
    for name, figure in {"Order": order, **_figures(summary)}.items():
        output.say(f"{name:<18}{figure}")
    for note in ["", *log.notes] if log.notes else ():
        output.say(note)


def _figures(summary: QueueSummary) -> dict[str, str]:
    waits = {
        "mean": summary.mean_wait_seconds,
        "median": summary.median_wait_seconds,
        "p99": summary.p99_wait_seconds,
        "longest": summary.longest_wait_seconds,
    }
    return {
        "Processors": f"{summary.processors:,}, {summary.utilisation_percent:.2f}% used",
        "Jobs": f"{summary.jobs:,} of {output.counted(summary.tenants, 'tenant')}, over {span_text(summary.seconds)}",
        "Bounded slowdown": f"mean {summary.mean_bounded_slowdown:.2f}",
        "Wait": "; ".join(f"{name} {span_text(seconds)}" for name, seconds in waits.items()),
        "Wait and run": f"mean {span_text(summary.mean_turnaround_seconds)}",
    }
