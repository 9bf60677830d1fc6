"""The commands for history and accounting."""

import csv
import io
import re
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import StrEnum
from itertools import islice
from typing import Annotated

import msgspec
import typer

from ringyard import Account, HistoryCoverage, PastRequest, PastRun
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, PANEL, Timeout, Url, connect
from ringyard.cli.reserving import parse_time
from ringyard.inventory.columns import FORMULA_START
from scheduler.model.amounts import BYTE_RESOURCES, parse_duration
from scheduler.model.errors import NotFound

_LAG = timedelta(seconds=30)
_AGO = re.compile(r"-?([0-9.]+\s*(?:ms|s|m|h|d))")
# A spreadsheet may also start a cell after a semicolon, a bar or a tab, whatever the quotes say.
_FORMULA = re.compile(rf"(^|[;|,\t\r\n])(?=[\s\"]*{FORMULA_START})")
_HISTORY_COLUMNS = (
    *("id", "tenant", "uid", "submitted_by", "submitted_at", "ended_at", "outcome", "cause"),
    *("seconds_waited", "seconds_run", "runs", "hosts", "incomplete"),
)


class ReportFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"


ReportOutput = Annotated[
    ReportFormat, typer.Option("--output", "-o", help="How to print the result.", rich_help_panel=PANEL)
]
OnlyTenant = Annotated[str | None, typer.Option(help="Only this tenant.")]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="From this time on, as in '2027-01-05 02:00'; or 7d for a week ago.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Up to this time. Times are local without a zone.")]


def register(app: typer.Typer) -> None:
    for command in (history, accounting):
        app.command()(command)


def history(
    id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Tell this request's waits and runs.")] = None,
    tenant: OnlyTenant = None,
    host: Annotated[str | None, typer.Option(help="Only what ran on this host.")] = None,
    since: Since = None,
    until: Until = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="The most to show; by default 50 in a table, and otherwise all.")
    ] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ReportOutput = ReportFormat.TABLE,
) -> None:
    """List the requests that have ended, newest first, or say why one waited and who evicted it.

    Example: ringyard history --tenant ml --since 7d
    """
    start, end = _time(since, "--since"), _time(until, "--until")
    limit = limit or (50 if form is ReportFormat.TABLE else sys.maxsize - 1)
    with connect(url, timeout) as client:
        coverage = client.get_history_coverage(since=start, until=end)
        found = list(islice(client.list_history(tenant=tenant, id=id, host=host, since=start, until=end), limit + 1))
    requests = found[:limit]
    _warn_of_gaps(coverage, end)
    if form is ReportFormat.JSON:
        _print_json(requests, coverage)
    elif form is ReportFormat.CSV:
        _print_csv(_HISTORY_COLUMNS, map(_csv_row, requests))
    elif id and not requests:
        raise NotFound(f"the history has no request {id} that has ended; `ringyard requests` lists those that have not")
    elif id:
        for number, request in enumerate(requests):
            _tell(request, after_another=number > 0)
    elif requests:
        headers = ["ID", "TENANT", "BY", "ENDED", "OUTCOME", "WAITED", "RAN", "RUNS", "HOSTS"]
        output.print_table(headers, map(_table_row, requests), optional=["BY"])
    else:
        output.hint("No request has ended in this span.")
    if len(found) > limit:
        output.hint(f"These are the newest {limit:,}; --limit shows more.")


def accounting(
    tenant: OnlyTenant = None,
    since: Since = None,
    until: Until = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ReportOutput = ReportFormat.TABLE,
) -> None:
    """Add up what each tenant held: in hours in the table, and in seconds in JSON and CSV.

    Example: ringyard accounting --since 2027-01-01 --until 2027-02-01 -o csv
    """
    start, end = _time(since, "--since"), _time(until, "--until")
    with connect(url, timeout) as client:
        coverage = client.get_history_coverage(since=start, until=end)
        accounts = list(client.list_accounts(tenant=tenant, since=start, until=end))
    _warn_of_gaps(coverage, end)
    resources = output.in_usual_order(resource for each in accounts for resource in each.seconds)
    if form is ReportFormat.JSON:
        _print_json(accounts, coverage)
    elif form is ReportFormat.CSV:
        rows = ([each.tenant, *(each.seconds.get(resource, 0) for resource in resources)] for each in accounts)
        _print_csv(["tenant", *(f"{resource}_seconds" for resource in resources)], rows)
    elif accounts:
        headers = [f"{each.upper()} {'GIB-' if each in BYTE_RESOURCES else ''}HOURS" for each in resources]
        hours = ([each.tenant, *(_hours(each, resource) for resource in resources)] for each in accounts)
        output.print_table(["TENANT", *headers], hours)
    else:
        output.hint("Nothing was held in this span.")


def _time(text: str | None, option: str) -> datetime | None:
    now = datetime.now(UTC)
    if text is not None and (ago := _AGO.fullmatch(text.strip())):
        return now - timedelta(seconds=parse_duration(ago[1], option))
    return None if text is None else parse_time(text, option, now)


def _warn_of_gaps(coverage: HistoryCoverage, end: datetime | None) -> None:
    for gap in coverage.gaps:
        start = f" from {output.local_time(gap.since)}" if gap.since.timestamp() else ""
        until = output.local_time(gap.until) if gap.until else "now"
        output.hint(f"The history is incomplete{start} until {until}: {gap.cause}.")
    recorded, now = coverage.recorded_until, datetime.now(UTC)
    if recorded and recorded < min(end or now, now - _LAG):
        output.hint(f"The history is recorded only until {output.local_time(recorded)}; `ringyard doctor` says why.")


def _tell(request: PastRequest, *, after_another: bool) -> None:
    if after_another:
        output.say()
    by, cause = f" by {request.submitted_by}" if request.submitted_by else "", request.cause and f" ({request.cause})"
    output.say(f"{request.id} of tenant {request.tenant}: {request.outcome}{cause}")
    output.say(f"Submitted {output.local_time(request.submitted_at)}{by}, ended {output.local_time(request.ended_at)}.")
    waits = sorted(request.waited.items(), key=lambda each: -each[1])
    reasons = ", ".join(f"{_duration(seconds)} for {code}" for code, seconds in waits)
    output.say(f"Waited {reasons}." if waits else "It did not wait.")
    if request.runs:
        rows = [
            [
                output.local_time(run.placed_at),
                _duration(_seconds_run([run])),
                output.some_of(run.hosts),
                output.amounts_text(run.resources),
                _evictor(run),
                run.cause,
            ]
            for run in request.runs
        ]
        output.print_table(["PLACED", "RAN", "HOSTS", "RESOURCES", "EVICTED BY", "CAUSE"], rows, ["EVICTED BY"])
    if request.incomplete:
        output.say("Some of its waits or runs are missing from the history.")


def _evictor(run: PastRun) -> str:
    if run.evicted_by is None:
        return ""
    return f"{run.evicted_by.tenant}/{run.evicted_by.id}" if run.evicted_by.id else "another tenant"


def _table_row(request: PastRequest) -> list[object]:
    return [
        request.id,
        request.tenant,
        request.submitted_by or "",
        output.local_time(request.ended_at),
        request.outcome,
        _duration(sum(request.waited.values())) if request.waited else "",
        _duration(_seconds_run(request.runs)) if request.runs else "",
        len(request.runs),
        output.some_of(_hosts(request)),
    ]


def _csv_row(request: PastRequest) -> list[object]:
    return [
        *(request.raw[column] or "" for column in _HISTORY_COLUMNS[:8]),
        round(sum(request.waited.values()), 3),
        round(_seconds_run(request.runs), 3),
        len(request.runs),
        " ".join(_hosts(request)),
        str(request.incomplete).lower(),
    ]


def _hosts(request: PastRequest) -> list[str]:
    return list(dict.fromkeys(host for run in request.runs for host in run.hosts))


def _seconds_run(runs: Iterable[PastRun]) -> float:
    return sum((run.ended_at - run.placed_at).total_seconds() for run in runs)


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    hours, rest = divmod(round(seconds), 3_600)
    return f"{hours}h{rest // 60:02}m" if hours else f"{rest // 60}m{rest % 60:02}s"


def _hours(account: Account, resource: str) -> str:
    if resource not in account.seconds:
        return ""
    return f"{Decimal(account.seconds[resource]) / 3_600 / (2**30 if resource in BYTE_RESOURCES else 1):.2f}"


def _print_json(items: Iterable[PastRequest | Account], coverage: HistoryCoverage) -> None:
    output.print_json({"items": [each.raw for each in items], "next": None, "coverage": msgspec.to_builtins(coverage)})


def _print_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In UTF-8. An apostrophe goes before any text that a spreadsheet would take for a formula."""
    text = io.StringIO()
    csv.writer(text).writerows(
        [_FORMULA.sub(r"\1'", output.printable(cell)) if isinstance(cell, str) else cell for cell in row]
        for row in (header, *rows)
    )
    sys.stdout.flush()
    sys.stdout.buffer.write(text.getvalue().encode())
