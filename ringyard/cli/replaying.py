"""The command that replays a trace, on a cluster or in a simulation."""

import asyncio
from pathlib import Path
from typing import Annotated, Any

import typer

from ring.errors import Fault
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, settings_from
from ringyard.replay.formats import DEFAULT_FORMAT, FORMATS, ONLY_SIMULATED, SWF, likely_format, read_trace
from ringyard.replay.report import ReplayReport, refusals_text, summarize
from ringyard.replay.sending import send_trace
from scheduler.model.errors import Invalid

_FAULTS_SHOWN = 20
_FORMAT_HELP = (
    f"One of: {', '.join(FORMATS)}. With --simulate also: {', '.join(ONLY_SIMULATED)}. "
    f"If not given, {SWF} for a .swf file and else {DEFAULT_FORMAT}."
)
_QUEUE_OPTIONS = ("order", "processors", "load")
_PACKING_OPTIONS = ("strategy", "shards", "fewer_hosts", "no_departures", "plot")
_CLUSTER_OPTIONS = ("clients", "url", "timeout")


def _simulated(help: str, *names: str, **bounds: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="Simulation", **bounds)


def _queued(help: str, **bounds: Any) -> Any:
    return typer.Option(help=help, rich_help_panel="Simulation of an SWF log", **bounds)


def _refuse_given(context: typer.Context, options: tuple[str, ...], cause: str) -> None:
    for name in options:
        if (source := context.get_parameter_source(name)) and source.name == "COMMANDLINE":
            raise Invalid(f"--{name.replace('_', '-')}: {cause}")


def replay(
    context: typer.Context,
    files: Annotated[list[Path], typer.Argument(metavar="FILE...", help="The trace's files; they may be gzipped.")],
    trace_format: Annotated[str | None, typer.Option("--format", help=_FORMAT_HELP)] = None,
    clients: Annotated[int, typer.Option(min=1, max=512, help="How many pods are in flight at once.")] = 32,
    simulate: Annotated[bool, _simulated("Use no cluster: decide here, on a virtual clock.", "--simulate")] = False,
    strategy: Annotated[str, _simulated("pack or spread; or, to compare, best-fit or first-fit.")] = "pack",
    shards: Annotated[int, _simulated("How many replicas share the hosts.", min=1, max=256)] = 3,
    fewer_hosts: Annotated[int, _simulated("Leave out this many hosts, evenly through the list.", min=0)] = 0,
    no_departures: Annotated[bool, _simulated("Let nothing depart, so that hosts fill.", "--no-departures")] = False,
    plot: Annotated[Path | None, _simulated("Draw the run into this file.", metavar="FILE.svg")] = None,
    order: Annotated[str, _queued("fair, the queue's own; or, to compare, easy.")] = "fair",
    processors: Annotated[int | None, _queued("The machine's size, in place of the log's.", min=1, max=10**9)] = None,
    load: Annotated[float, _queued("Let jobs arrive so many times as fast, such as 1.2.")] = 1.0,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Send a trace to an empty cluster and recount the ledger, or simulate it with no cluster.

    Example: ringyard replay openb_node_list_all_node.csv openb_pod_list_default.csv
    """
    trace_format = likely_format(files) if trace_format is None else trace_format
    if simulate:
        # Only now, so that other commands start without NumPy.
        from ringyard.cli import simulating
        from ringyard.replay.simulation.formats import read_workload

        _refuse_given(context, _CLUSTER_OPTIONS, "has no effect with --simulate")
        if trace_format == SWF:
            _refuse_given(context, _PACKING_OPTIONS, "has no effect on an SWF log")
            simulating.report_on_queues(files, order, processors, load, form)
            return
        _refuse_given(context, _QUEUE_OPTIONS, "needs an SWF log")
        simulating.check_options(strategy, plot)
        workload = read_workload(trace_format, files).with_fewer_hosts(fewer_hosts)
        simulating.report_on(workload.without_departures() if no_departures else workload, shards, strategy, plot, form)
        return
    _refuse_given(context, (*_PACKING_OPTIONS, *_QUEUE_OPTIONS), "needs --simulate")
    settings = settings_from(url, timeout)
    trace = read_trace(trace_format, files)
    report = summarize(asyncio.run(send_trace(trace, settings, clients, output.progress)))
    if form is Format.JSON:
        output.print_json(report)
    else:
        show_report(report)
    if not report.clean:
        raise Fault(f"the recount found {output.counted(len(report.faults), 'fault')}; the first: {report.faults[0]}")


def show_report(report: ReplayReport) -> None:
    figures = {
        "Hosts": f"{report.hosts:,}",
        "Pods": f"{report.pods:,}",
        "Placed": f"{report.placed:,}",
        "Refused": refusals_text(report.refusals),
        "Failed": f"{report.failed:,}",
        "Rate": f"{report.answers_per_second:,.0f} answers/s, over {report.seconds:.1f} s",
        "Latency": ", ".join(f"{name} {value:,.1f} ms" for name, value in report.latency_ms.items()),
        "Kicks": f"{report.kicks:,}",
        "Escalations": f"{report.escalations:,}",
    }
    for name, figure in figures.items():
        output.say(f"{name:<13}{figure}")
    output.say()
    shares = ((name, report.allocation[name]) for name in output.in_usual_order(report.allocation))
    output.print_table(
        ["RESOURCE", "USED", "CAPACITY", "ALLOCATED"],
        (
            [
                name,
                output.amount_text(name, share.used),
                output.amount_text(name, share.capacity),
                f"{share.percent}%",
            ]
            for name, share in shares
        ),
    )
    output.say()
    if report.clean:
        output.say("The recount is clean: each pod was placed once or rightly refused, and every host adds up.")
    for fault in report.faults[:_FAULTS_SHOWN]:
        output.say(f"Fault: {fault}")
