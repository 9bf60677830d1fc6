"""The command line as Typer builds it."""

import typer

from ringyard.cli.main import app

ROOT = typer.main.get_command(app)


def all_commands(command=ROOT, path=()):
    yield path, command
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from all_commands(subcommand, (*path, name))


def parse(words: list[str]) -> None:
    """Raises what the command line would for an unknown command or flag, without running anything."""
    command, context = ROOT, None
    while hasattr(command, "commands") and words and (command is not ROOT or not words[0].startswith("--")):
        context = command.context_class(command, parent=context)
        if words[0] not in command.commands and command.name == "chaos":
            words = ["run", *words]
        command, words = command.commands[words[0]], words[1:]
    context = command.context_class(command, parent=context, **command.context_settings)
    _, extra, _ = command.make_parser(context).parse_args(list(words))
    assert not extra, f"unexpected {extra}"
