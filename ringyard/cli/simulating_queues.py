"""`ringyard replay --simulate` on an SWF log. Imported only when asked for, as it loads the scheduler."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from ringyard.cli import output, wording
from ringyard.cli.options import Format
from ringyard.cli.simulating import span_text
from ringyard.replay.simulation.queueing import ORDERS, QueueSummary, start_times, summarize
from ringyard.replay.swf import read_swf
from scheduler.errors import Invalid
from scheduler.names import shown

_LEAST_LOAD, _MOST_LOAD = 0.01, 100


def report_on(files: Sequence[Path], order: str, processors: int | None, load: float, form: Format) -> None:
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
        "Jobs": f"{summary.jobs:,} of {wording.counted(summary.tenants, 'tenant')}, over {span_text(summary.seconds)}",
        "Bounded slowdown": f"mean {summary.mean_bounded_slowdown:.2f}",
        "Wait": "; ".join(f"{name} {span_text(seconds)}" for name, seconds in waits.items()),
        "Wait and run": f"mean {span_text(summary.mean_turnaround_seconds)}",
    }
