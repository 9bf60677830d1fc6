"""The commands that show the policy chain, and that show and report readings."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

import typer

from ringyard.api.policies import Policy
from ringyard.cli import completion, output, wording
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.client import wire
from ringyard.client.errors import Refused
from scheduler.durations import parse_duration
from scheduler.errors import Invalid, NotFound
from scheduler.names import check_name, shown

_WORDS = {"true": True, "false": False, "": None}


def register(app: typer.Typer) -> None:
    for command in (policies, readings, report):
        app.command()(command)


def policies(
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="Take this policy out of the chain.")] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show the policy chain in its order, and whether each gate is open; or delete a policy. `apply` sets them.

    Example: ringyard policies --delete load-below-bound
    """
    with connect(url, timeout) as client:
        if delete is not None:
            with suppress(Refused):  # It is there, but unreadable.
                client.get_policy(check_name(delete, "--delete"))
            client.delete_policy(delete)
            if form is Format.JSON:
                output.print_json({"deleted": delete})
            else:
                output.say(f"Deleted the policy {delete}.")
            return
        chain = sorted(client.list_policies(), key=lambda policy: (policy.priority, policy.name))
    if form is Format.JSON:
        output.print_json_list(policy.raw for policy in chain)
    elif chain:
        headers = ["PRIORITY", "POLICY", "KIND", "RULE", "WHEN", "STATE"]
        output.print_table(headers, map(_row, chain), optional=["WHEN", "STATE"])
    else:
        output.hint("There are no policies. Set some with `ringyard apply -f`.")


def readings(
    hosts: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST]...", help="The site if none is given.", autocompletion=completion.host_names),
    ] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show the readings that rules now see, of the site or of some hosts.

    Example: ringyard readings h1 h2
    """
    names = [check_name(name, "HOST") for name in hosts or ()]
    with connect(url, timeout) as client:
        state = client.get_state(names)
    if unknown := sorted(set(names) - {host.name for host in state.hosts}):
        raise NotFound(f"there is no host {unknown[0]}")
    sheets: Mapping[str, Mapping[str, object]] = {host.name: host.metrics for host in state.hosts} or {"": state.site}
    rows = [[host, name, _shown(sheet[name])] for host, sheet in sheets.items() for name in sorted(sheet)]
    if form is Format.JSON:
        output.print_json(state.raw)
    elif rows:
        output.print_table(["HOST", "READING", "VALUE"], rows, optional=["HOST"])
    else:
        output.hint("There are no readings, or all are past their ttl.")


def report(
    values: Annotated[list[str], typer.Argument(metavar="NAME=VALUE...", help="NAME= withdraws a reading.")],
    host: Annotated[str | None, typer.Option(help="Whose readings they are. The site's if not given.")] = None,
    ttl: Annotated[str, typer.Option(help="How long they count.")] = "60s",
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Report readings for rules to read: numbers, true, false or text.

    Example: ringyard report db_queries=250 maintenance=false --ttl 5m
    """
    parsed, seconds = dict(map(_reading, values)), parse_duration(ttl, "--ttl")
    with connect(url, timeout) as client:
        client.report(parsed, None if host is None else check_name(host, "--host"), ttl=seconds)
    if form is Format.JSON:
        output.print_json({"host": host, "values": parsed, "ttl": seconds})
    else:
        output.say(f"Reported {wording.counted(len(parsed), 'reading')} of {host or 'the site'}.")


def _row(policy: Policy) -> list[object]:
    rules = {"filter": policy.filter, "score": policy.score, "gate": policy.gate}
    kind = next((kind for kind, rule in rules.items() if rule), "plugin")
    rule = rules.get(kind) or policy.url or " ".join(policy.command or ())
    state = ": ".join(filter(None, (policy.status.state, policy.status.detail))) if policy.status else ""
    return [policy.priority, policy.name, kind, " ".join(rule.split()), " ".join((policy.when or "").split()), state]


def _shown(value: object) -> str:
    return wire.encode(value).decode().removesuffix(".0")


def _reading(word: str) -> tuple[str, bool | float | str | None]:
    name, equals, text = word.partition("=")
    if not equals:
        raise Invalid(f"{shown(word)} is not NAME=VALUE")
    try:
        number = float(text)
    except ValueError:
        return name, _WORDS.get(text.lower(), text)
    if not math.isfinite(number):
        raise Invalid(f"{shown(word)}: a reading must be finite")
    return name, number
