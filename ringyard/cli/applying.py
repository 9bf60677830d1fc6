"""The commands that apply bundles, and that show and delete probes."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

from ringyard import ApiError
from ringyard.api.policies import Change, Probe
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.client import wire
from ringyard.client.errors import Refused
from scheduler.errors import Invalid
from scheduler.names import check_name

_ACTIONS = ("created", "changed", "deleted", "unchanged")


def register(app: typer.Typer) -> None:
    app.command()(apply)
    app.command()(probes)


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
    from ringyard.inventory.bundles import read_bundles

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
        output.print_table(["NAME", "ASKS", "READING", "EVERY", "STATE", "AGE", "RESULT"], map(_row, found))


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


def _row(probe: Probe) -> list[str]:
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
