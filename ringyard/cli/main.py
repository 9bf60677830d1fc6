"""The command line's entry point: the list of commands and its help.

It is the one place where a failure becomes a line and an exit status.
"""

import io
import os
import sys
from importlib.metadata import entry_points, version
from typing import Annotated, Any

import typer

from ringyard.cli import (
    backups,
    bridging,
    doctor,
    explaining,
    failures,
    history,
    host_edits,
    importing,
    jobs,
    listing,
    moving,
    output,
    placing,
    policies,
    queueing,
    replaying,
    reserving,
    servers,
    tenants,
    tokens,
    working,
)

_PANELS = {
    "Place work": ("submit", "run", "wait", "release", "renew", "resize", "update", "logs"),
    "Ask why": ("explain", "plan", "capacity", "doctor"),
    "Look": ("status", "hosts", "pools", "requests", "queue", "events", "history", "accounting"),
    "Manage hosts": ("import", "adopt", "export", "label", "cordon", "uncordon", "drain", "move", "defrag"),
    "Plan ahead": ("reserve", "reservations"),
    "Set the rules": ("tenant", "tenants", "apply", "policies", "probes", "readings", "report", "profile"),
    "Run a cluster": ("up", "serve", "agent", "bridge", "token", "backup", "restore", "accept-ledger", "audit"),
    "Try it out": ("replay", "chaos"),
}


def arrange(root: Any) -> None:
    """`root` is the group that Typer builds. A command from another package stays in the default panel, last."""
    arranged = {}
    for panel, names in _PANELS.items():
        for name in filter(root.commands.__contains__, names):
            arranged[name] = root.commands[name]
            arranged[name].rich_help_panel = panel
    root.commands = arranged | root.commands
    _hide_types_of_switches(root)


def _hide_types_of_switches(command: Any) -> None:
    """Typer shows `<bool>` beside a switch, as if it took a value."""
    for parameter in filter(None, (*command.params, command.get_help_option(command.context_class(command)))):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for subcommand in getattr(command, "commands", {}).values():
        _hide_types_of_switches(subcommand)


app = typer.Typer(
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(servers.up)
app.command()(servers.serve)
importing.register(app)
app.command(cls=jobs.KeepsSeparator)(placing.submit)
app.command()(placing.release)
app.command()(listing.hosts)
app.command()(listing.pools)
app.command()(listing.requests)
app.command()(listing.status)
app.command()(replaying.replay)
app.command()(doctor.doctor)
for _module in (
    explaining,
    queueing,
    reserving,
    listing,
    host_edits,
    moving,
    policies,
    working,
    bridging,
    backups,
    history,
    tenants,
    tokens,
):
    _module.register(app)
for _entry_point in entry_points(group="ringyard.commands"):
    _entry_point.load()(app)


def _print_version(wanted: bool) -> None:
    if wanted:
        output.say(f"ringyard {version('ringyard')}")
        raise typer.Exit


@app.callback()
def _ringyard(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Place work on hosts, with a sharded scheduler that never overbooks and never refuses what fits.

    Example: ringyard submit --cpu 2 --memory 4Gi --count 50
    """


def run(words: list[str]) -> int:
    """Run one command line, and return its exit status."""
    try:
        commands = typer.main.get_command(app)
        arrange(commands)
        status = commands.main(words or ["--help"], prog_name="ringyard", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        # The reader left early, as `head` does. Without this, Python complains when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return failures.ExitStatus.FAILED
    except Exception as error:
        if os.environ.get("RINGYARD_DEBUG"):
            raise
        line, status = failures.explain(error)
        output.complain("; ".join([line, *getattr(error, "__notes__", [])]))
    return int(status or 0)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A label may hold what the terminal cannot show.
    sys.exit(run(sys.argv[1:]))
