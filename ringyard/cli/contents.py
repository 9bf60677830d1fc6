"""How `--help` groups the commands."""

from typing import Any

_PANELS = {
    "Place work": ("submit", "run", "release", "renew", "resize", "logs"),
    "Ask why": ("explain", "plan", "capacity", "doctor"),
    "Look": ("status", "hosts", "pools", "requests", "queue", "events"),
    "Manage hosts": ("import", "adopt", "export", "cordon", "uncordon", "drain", "move", "defrag"),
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
