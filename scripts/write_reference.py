"""Write the tables of commands and routes into the manual, from their declarations. `make docs` runs this.

A table stands between `<!-- generated: NAME -->` and `<!-- end -->`. The text around it is written by hand.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

import typer

from ringyard.api.endpoints import PAGING, TENANT, UID, Endpoint
from ringyard.api.openapi import SECTIONS
from ringyard.cli.main import app, arrange
from ringyard.cli.placing import RequestFlags

PAGES = [Path(__file__).parents[1] / "docs/reference" / name for name in ("cli.md", "api.md")]
_GENERATED = re.compile(r"(<!-- generated: (\S+) -->\n).*?(<!-- end -->)", re.DOTALL)
_REQUEST_FLAGS = {each.name for each in fields(RequestFlags)}
_SHARED_FLAGS = {"--url", "--timeout", "--output"}
_SHARED_PARAMETERS = {each.name for each in (*PAGING, TENANT, UID)}


def regenerated(text: str) -> str:
    """A page with each of its generated tables brought up to date."""
    return _GENERATED.sub(lambda match: f"{match[1]}{_TABLES[match[2]]()}\n{match[3]}", text)


def _commands() -> str:
    panels: dict[str, list[tuple[str, ...]]] = {}
    for name, command in _root().commands.items():
        panels.setdefault(command.rich_help_panel, []).extend(_command_rows(name, command))
    return "\n\n".join(_table((panel, "What it does", "Flags"), rows) for panel, rows in panels.items())


def _command_rows(name: str, command: Any) -> Iterator[tuple[str, ...]]:
    if hasattr(command, "commands"):
        for word, subcommand in command.commands.items():
            yield from _command_rows(f"{name} {word}", subcommand)
        return
    arguments = [each.metavar or _metavar(each) for each in command.params if each.param_type_name == "argument"]
    yield f"`{' '.join([name, *arguments])}`", command.help.split("\n")[0], _flags(command)


def _metavar(argument: Any) -> str:
    return str(argument.name.upper() if argument.required else f"[{argument.name.upper()}]")


def _flags(command: Any) -> str:
    if command.name == "serve":
        return "[Below](#the-flags-of-serve)"
    own = [each for each in command.params if each.param_type_name == "option" and each.opts[0] not in _SHARED_FLAGS]
    if {each.name for each in own} >= _REQUEST_FLAGS:
        more = _flag_names(each for each in own if each.name not in _REQUEST_FLAGS)
        return f"The request flags, {more}".removesuffix(", ")
    return _flag_names(own)


def _flag_names(options: Iterable[Any]) -> str:
    return " ".join(f"`{option.opts[0]}`" for option in options)


def _request_flags() -> str:
    return _flag_names(each for each in _root().commands["plan"].params if each.name in _REQUEST_FLAGS)


def _serve_flags() -> str:
    rows = []
    for option in _root().commands["serve"].params:
        default = getattr(option.default, "value", option.default)
        rows.append((f"`{option.opts[0]}`", option.help + (f" Default `{default}`." if default else "")))
    return _table(("Flag", "Meaning"), rows)


def _routes() -> str:
    return "\n\n".join(
        _table((section.tag.capitalize(), "What it does"), map(_route_row, section.endpoints))
        for section in SECTIONS
        if not section.internal
    )


def _route_row(endpoint: Endpoint[Any]) -> tuple[str, ...]:
    query = "&".join(f"{each.name}=" for each in endpoint.query if each.name not in _SHARED_PARAMETERS)
    target = f"{endpoint.path}?{query}".removesuffix("?")
    return f"`{endpoint.method} {target}`", f"{endpoint.summary}. {endpoint.details.get('detail', '')}".strip()


def _root() -> Any:
    root = typer.main.get_command(app)
    arrange(root)
    return root


def _table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


_TABLES: dict[str, Callable[[], str]] = {
    "commands": _commands,
    "request-flags": _request_flags,
    "serve-flags": _serve_flags,
    "routes": _routes,
}

if __name__ == "__main__":
    for page in PAGES:
        page.write_text(regenerated(page.read_text()))
