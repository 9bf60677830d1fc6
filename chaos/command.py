"""The command `ringyard chaos`, which joins the CLI through an entry point. It loads what it needs late."""

import asyncio
import secrets
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console
from typer.core import TyperGroup

from chaos.plan import SCENARIOS, make_plan
from chaos.simulation import command as simulation
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, settings_from
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid

if TYPE_CHECKING:
    from chaos.history import History

EXIT_STATUS = {"valid": 0, "invalid": 1, "unknown": 3}

_RUNS_FOLDER = Path("chaos-runs")


class _RunByDefault(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and args[0] in (*self.commands, *ctx.help_option_names)
        return super().parse_args(ctx, args if named else ["run", *args])


def register(app: typer.Typer) -> None:
    group = typer.Typer(
        cls=_RunByDefault,
        help="Break a cluster on purpose, and check what its clients saw.\n\n"
        "`run` is the default. Exit status: 0 valid, 1 invalid, 2 bad usage or input, 3 unknown.\n\n"
        "Example: ringyard chaos run kill-shard",
    )
    group.command()(run)
    simulation.register(group)
    group.command()(check)
    group.command("list")(list_scenarios)
    app.add_typer(group, name="chaos")


def run(
    scenario: Annotated[str, typer.Argument(help="One of those that `ringyard chaos list` shows.")] = "mixed",
    seed: Annotated[
        int | None, typer.Option(min=0, help="Decides the faults and the workload.", show_default="random")
    ] = None,
    duration: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="How long faults are injected.", show_default="the scenario's"),
    ] = None,
    min_faults: Annotated[
        int | None, typer.Option(min=1, help="Go on until this many have taken effect.", show_default="the scenario's")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=16, help="How many replicas to start with.", show_default="3")
    ] = None,
    faults: Annotated[
        str | None, typer.Option(metavar="NAMES", help="Faults, joined by commas.", show_default="the scenario's")
    ] = None,
    zookeeper_nodes: Annotated[
        int | None,
        typer.Option(
            metavar="0|1|3",
            help="ZooKeeper's size; 0 is the embedded store.",
            show_default="3 if a fault targets it, else 1",
        ),
    ] = None,
    url: Annotated[
        str | None,  # Never from RINGYARD_URL: a cluster is used only if it is named here.
        typer.Option(help="Use your own cluster, without hosts or requests: its replicas, joined by commas."),
    ] = None,
    fault_command: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COMMAND", help="With --url: a shell command that injects and undoes a fault. Repeatable."
        ),
    ] = None,
    rate: Annotated[float, typer.Option(help="The most plain calls a second, on average.")] = 50,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new folder for the history, report and logs.", show_default="in chaos-runs"
        ),
    ] = None,
) -> None:
    """Drive a workload through faults, and check the history. Without --url, it starts a cluster on this machine.

    Example: ringyard chaos run kill-coordinator --seed 7
    """
    seconds = None if duration is None else parse_duration(duration, "--duration")
    seed = secrets.randbelow(10**6) if seed is None else seed
    plan = make_plan(
        scenario,
        seed=seed,
        replicas=replicas,
        rate=rate,
        seconds=seconds,
        min_faults=min_faults,
        nodes=zookeeper_nodes,
        faults=faults,
        url=url,
        commands=fault_command or (),
    )

    from chaos.history import FILE_NAME
    from chaos.lab import run as lab
    from chaos.lab.staging import read_initial_state
    from chaos.lab.testbed import remove_store
    from chaos.report import PAGE_NAME
    from ringyard.local.errors import LaunchFailed

    before = None if url is None else asyncio.run(read_initial_state(settings_from(url, DEFAULT_TIMEOUT)))
    folder = _empty_folder(out or _RUNS_FOLDER / f"{time.strftime('%Y%m%d-%H%M%S')}-{scenario}-{seed}")
    console = _console()
    console.print(f"Running: {plan.command}")
    try:
        problem = lab.run(plan, folder, console, before)
    except LaunchFailed as error:
        output.complain(error.detail)
        raise typer.Exit(EXIT_STATUS["unknown"]) from None
    status = _judge(_load(folder / FILE_NAME), folder / PAGE_NAME)
    output.say(f"History: {folder / FILE_NAME}")
    if problem:
        output.complain(problem)
        status = status or EXIT_STATUS["unknown"]
    if status == EXIT_STATUS["valid"]:  # The store's files are large, and of use only for a post-mortem.
        remove_store(folder)
    raise typer.Exit(status)


def check(
    history: Annotated[Path, typer.Argument(help="A saved history, or the folder of its run.")],
    report: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the HTML report here.")] = None,
) -> None:
    """Check a saved history again.

    Example: ringyard chaos check my-run --report report.html
    """
    from chaos.history import FILE_NAME

    path = history / FILE_NAME if history.is_dir() else history
    loaded = _load(path)
    if report and (report.is_dir() or not report.parent.is_dir() or (report.exists() and report.samefile(path))):
        raise Invalid(f"--report: {report} must be a file in a folder that exists, and not the history itself")
    raise typer.Exit(_judge(loaded, report))


def list_scenarios() -> None:
    """Show the scenarios. Each fault is also a scenario of its own, of 20 seconds.

    Example: ringyard chaos list
    """
    output.print_table(("SCENARIO", "WHAT IT DOES"), [(name, each.about) for name, each in SCENARIOS.items()])


def _load(path: Path) -> "History":
    from chaos.history import NotAHistory, load

    try:
        return load(path)
    except NotAHistory as error:
        raise Invalid(str(error)) from None


def _judge(history: "History", page: Path | None) -> int:
    from chaos import checker, report

    judgement = checker.check(history)
    report.summarize(history, judgement, _console())
    if page:
        report.write_page(history, judgement, page)
        output.say(f"Report:  {page}")
    return EXIT_STATUS[judgement.verdict]


def _console() -> Console:
    return Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def _empty_folder(folder: Path) -> Path:
    folder = folder.expanduser()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise Invalid(f"--out: {folder} is not empty; name a new folder")
    except OSError as error:
        raise Invalid(f"--out: cannot use {folder}: {error.strerror}") from None
    return folder
