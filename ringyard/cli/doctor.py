"""The command that looks for mistakes in a set-up."""

import asyncio
import difflib
import os
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ringyard.cli import output
from ringyard.cli.failures import ExitStatus
from ringyard.cli.options import DEFAULT_URL, PANEL, Format, Output, Url, settings_from
from ringyard.doctor.asking import visit_replicas, visit_zookeeper
from ringyard.doctor.checks import Finding, Level, fine, judge_replicas, judge_zookeeper, problem, warning
from ringyard.doctor.embedded import judge_folder
from ringyard.server.access.tokens import read_tokens
from ringyard.server.settings import parse_store
from scheduler.model.errors import Invalid

_VARIABLES_WITHOUT_FLAGS = (
    "RINGYARD_TOKEN",
    "RINGYARD_CA",
    "RINGYARD_DEBUG",
    "RINGYARD_ZOOKEEPER_JAR",
    "RINGYARD_HOSTS",
)


def doctor(
    ctx: typer.Context,
    store: Annotated[
        str | None, typer.Option(envvar="RINGYARD_STORE", metavar="URL", help="Also check a replica's --store.")
    ] = None,
    tokens: Annotated[
        Path | None, typer.Option(envvar="RINGYARD_TOKENS", metavar="FILE", help="Also check a replica's --tokens.")
    ] = None,
    url: Url = DEFAULT_URL,
    timeout: Annotated[str, typer.Option(help="How long to wait for each answer.", rich_help_panel=PANEL)] = "15s",
    form: Output = Format.TABLE,
) -> None:
    """Look for the usual mistakes in a set-up, and say how to mend each. Exits with 1 on a problem.

    Example: ringyard doctor --store zk://zk1:2181,zk2:2181,zk3:2181/ringyard
    """
    settings = settings_from(url, timeout)
    findings = [*_misspelt_variables(ctx.find_root().command)]
    if store is not None:
        findings += _store(store, settings.timeout_seconds)
    if tokens is not None:
        findings.append(_token_file(tokens))
    findings += judge_replicas(asyncio.run(visit_replicas(settings)), has_token=bool(settings.token))
    if form is Format.JSON:
        output.print_json_list(map(asdict, findings))
    else:
        for finding in findings:
            output.say(f"{finding.level:<8} {finding.subject}: {finding.detail}")
            if finding.remedy:
                output.say(f"{'':<8} {finding.remedy}")
    if any(finding.level is Level.PROBLEM for finding in findings):
        raise typer.Exit(ExitStatus.FAILED)


def _misspelt_variables(root: Any) -> Iterator[Finding]:
    known = sorted({*_VARIABLES_WITHOUT_FLAGS, *_variables(root)})
    for name in sorted(os.environ.keys() - set(known)):
        if meant := difflib.get_close_matches(name.upper(), known, n=1, cutoff=0.9):
            yield warning(name, "nothing reads this variable", f"Did you mean {meant[0]}?")


def _variables(command: Any) -> Iterator[str]:
    yield from (parameter.envvar for parameter in command.params if isinstance(parameter.envvar, str))
    for subcommand in getattr(command, "commands", {}).values():
        yield from _variables(subcommand)


def _store(store: str, seconds: float) -> list[Finding]:
    address = parse_store(store)
    if not isinstance(address, Path):
        return [*judge_zookeeper(asyncio.run(visit_zookeeper(address.servers, seconds)))]
    return [judge_folder(address)]


def _token_file(path: Path) -> Finding:
    try:
        count = len(read_tokens(path))
    except (Invalid, OSError) as error:
        return problem("--tokens", str(error), "`ringyard token create` makes the file.")
    if not count:
        return problem("--tokens", f"{path} has no token, so nobody can call", "Add one with `ringyard token create`.")
    return fine("--tokens", f"{path} has {count:,}")
