"""The command that shows what kinds of task ask for, against what they use."""

from collections.abc import Iterator
from typing import Annotated

import typer

from ringyard.api.profiles import Usage
from ringyard.cli import output, wording
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from scheduler.errors import Invalid

_FIGURES = ("asked", "mean", "usual", "peak", "booked")


def register(app: typer.Typer) -> None:
    app.command()(profile)


def profile(
    name: Annotated[str | None, typer.Argument(help="One profile. All learned ones if not given.")] = None,
    tenant: Annotated[str | None, typer.Option(help="The tenant whose runs taught it.")] = None,
    forget: Annotated[bool, typer.Option("--forget", help="Drop what has been learned of it.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show what kinds of task ask for, what they use, and what `--book learned` would book.

    Example: ringyard profile nightly
    """
    if forget and name is None:
        raise Invalid("--forget: name the profile to forget")
    with connect(url, timeout) as client:
        found = list(client.list_usage(tenant=tenant)) if name is None else [client.get_usage(name, tenant=tenant)]
        if forget:
            client.forget_usage(found[0].name, tenant=found[0].tenant)
    found.sort(key=lambda usage: (usage.tenant, wording.natural_order(usage.name)))
    if form is Format.JSON and name is None:
        output.print_json_list(usage.raw for usage in found)
    elif form is Format.JSON:
        output.print_json(found[0].raw)
    elif forget:
        output.say(f"Forgot {wording.counted(found[0].runs, 'run')} of {name}.")
    elif not found:
        output.hint("No usage has been reported. Give a job a `profile`, and its agent reports each run.")
    else:
        rows = (row for usage in found for row in _rows(usage))
        output.print_table(["PROFILE", "TENANT", "RUNS", "RESOURCE", *map(str.upper, _FIGURES)], rows)
        if young := [usage.name for usage in found if not usage.ready]:
            output.say(f"Booked as asked until more runs are reported: {wording.some_of(young)}")


def _rows(usage: Usage) -> Iterator[list[object]]:
    for resource in wording.in_usual_order(usage.peak):
        amounts = (getattr(usage, figure).get(resource) for figure in _FIGURES)
        cells = ["" if amount is None else wording.amount_text(resource, amount) for amount in amounts]
        yield [usage.name, usage.tenant, usage.runs, resource, *cells]
