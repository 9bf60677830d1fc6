"""The commands for policies, readings, probes, profiles and bundles."""

import difflib
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ringyard import ApiError
from ringyard.api.policies import Change, Policy, Probe
from ringyard.api.profiles import Usage
from ringyard.cli import options, output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.client import wire
from ringyard.client.errors import Refused
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.names import check_name, shown

_WORDS = {"true": True, "false": False, "": None}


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
        typer.Argument(metavar="[HOST]...", help="The site if none is given.", autocompletion=options.host_names),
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
        output.say(f"Reported {output.counted(len(parsed), 'reading')} of {host or 'the site'}.")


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


_ACTIONS = ("created", "changed", "deleted", "unchanged")


def apply(
    files: Annotated[
        list[Path],
        typer.Option("--file", "-f", metavar="FILE", help="YAML or JSON; - is standard input. Can be repeated."),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check and show the diff, but change nothing.")] = False,
    delete: Annotated[bool, typer.Option("--delete", help="Delete what the bundle names.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Set the policies, probes and profiles of a bundle, and show the diff. One bad entry changes nothing.

    Example: ringyard apply -f bundles/load-below-bound.yaml --dry-run
    """
    from ringyard.inventory.documents import read_bundles

    bundle = read_bundles(files)
    documents = {section: [entry.document for entry in entries] for section, entries in bundle.items() if entries}
    with connect(url, timeout) as client:
        try:
            applied = client.apply(documents, dry_run=dry_run, delete=delete)
        except ApiError as error:
            if not (entry := error.raw.get("entry")):
                raise
            place = bundle[entry["section"]][entry["index"]].place
            raise Invalid(f"{place}: {error.detail}; nothing was changed") from None
    if form is Format.JSON:
        output.print_json(applied.raw)
        return
    for change in applied.changes:
        output.say(f"{change.kind} {change.name}: {change.action}")
        for line in _diff(change):
            output.say(f"  {line}")
    actions = [change.action for change in applied.changes]
    counts = ", ".join(f"{actions.count(action)} {action}" for action in _ACTIONS if action in actions)
    output.say(f"Dry run, so nothing was stored: {counts}." if dry_run else f"Applied: {counts}.")


def probes(
    delete: Annotated[str | None, typer.Option(metavar="NAME", help="Delete this probe and its readings.")] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """List the probes, each with its last result or error; or delete one.

    Example: ringyard probes --delete internet
    """
    with connect(url, timeout) as client:
        if delete is not None:
            with suppress(Refused):  # It is there, but unreadable.
                client.get_probe(check_name(delete, "--delete"))
            client.delete_probe(delete)
            if form is Format.JSON:
                output.print_json({"deleted": delete})
            else:
                output.say(f"Deleted the probe {delete}.")
            return
        found = list(client.list_probes())
    if form is Format.JSON:
        output.print_json_list(probe.raw for probe in found)
    elif not found:
        output.hint("No probes. Add some with `ringyard apply -f FILE`.")
    else:
        output.print_table(["NAME", "ASKS", "READING", "EVERY", "STATE", "AGE", "RESULT"], map(_probe_row, found))


def _diff(change: Change) -> Iterator[str]:
    before, after = (list(_lines(each or {})) for each in (change.before, change.after))
    for tag, old, old_end, new, new_end in difflib.SequenceMatcher(None, before, after).get_opcodes():
        if tag != "equal":
            yield from (f"- {line}" for line in before[old:old_end])
            yield from (f"+ {line}" for line in after[new:new_end])


def _lines(document: Mapping[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in document.items():
        if isinstance(value, dict):
            yield from _lines(value, f"{prefix}{key}.")
        elif prefix or key != "name":
            text = value.strip() if isinstance(value, str) else wire.encode(value).decode().removesuffix(".0")
            yield f"{prefix}{key}: {text}"


def _probe_row(probe: Probe) -> list[str]:
    from ringyard.probes.schema import SOURCES

    status, every = probe.status, f"{float(probe.raw['every']):g}s"
    kind = next((kind for kind in SOURCES if kind in probe.raw), "")
    source = probe.raw.get(kind, {})
    per_host = "host_from" in source or (kind == "zabbix" and "host" not in source)
    reading = f"{'host.metrics' if per_host or probe.host else 'site'}.{probe.reading}"
    if status is None or status.at is None:
        return [probe.name, kind, reading, every, status.state if status else "", "", ""]
    if status.error:
        result = status.error
    elif status.hosts is not None:
        result = f"on {status.hosts:,} of {status.hosts + (status.skipped or 0):,} hosts"
    else:
        result = f"{float(status.value or 0):.12g}"
    age = f"{max((datetime.now(UTC) - status.at).total_seconds(), 0):.0f}s"
    return [probe.name, kind, reading, every, status.state, age, result]


_FIGURES = ("asked", "mean", "usual", "peak", "booked")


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
    found.sort(key=lambda usage: (usage.tenant, output.natural_order(usage.name)))
    if form is Format.JSON and name is None:
        output.print_json_list(usage.raw for usage in found)
    elif form is Format.JSON:
        output.print_json(found[0].raw)
    elif forget:
        output.say(f"Forgot {output.counted(found[0].runs, 'run')} of {name}.")
    elif not found:
        output.hint("No usage has been reported. Give a job a `profile`, and its agent reports each run.")
    else:
        rows = (row for usage in found for row in _rows(usage))
        output.print_table(["PROFILE", "TENANT", "RUNS", "RESOURCE", *map(str.upper, _FIGURES)], rows)
        if young := [usage.name for usage in found if not usage.ready]:
            output.say(f"Booked as asked until more runs are reported: {output.some_of(young)}")


def _rows(usage: Usage) -> Iterator[list[object]]:
    for resource in output.in_usual_order(usage.peak):
        amounts = (getattr(usage, figure).get(resource) for figure in _FIGURES)
        cells = ["" if amount is None else output.amount_text(resource, amount) for amount in amounts]
        yield [usage.name, usage.tenant, usage.runs, resource, *cells]


def register(app: typer.Typer) -> None:
    for command in (policies, readings, report):
        app.command()(command)
    app.command()(apply)
    app.command()(probes)
    app.command()(profile)
