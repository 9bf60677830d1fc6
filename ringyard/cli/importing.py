"""The commands that import and export hosts, and that adopt running work.

The readers are imported late, so that other commands start quickly.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ringyard import Client, RingyardError, Unavailable
from ringyard.cli import output
from ringyard.cli.failures import ExitStatus
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect, settings_from
from ringyard.inventory.entries import Inventory
from ringyard.inventory.text import STANDARD_INPUT, DecimalMark, FileFormat, Hints, format_by_suffix
from scheduler.model.errors import Invalid
from scheduler.model.names import shown

_PANEL = "Where a file is ambiguous"
_EXAMPLE_CHARS = 40

FormatHint = Annotated[
    FileFormat | None, typer.Option("--format", help="Whatever the suffix says.", rich_help_panel=_PANEL)
]
EncodingHint = Annotated[
    str | None, typer.Option("--encoding", help="Such as cp1250 or shift_jis.", rich_help_panel=_PANEL)
]
DecimalHint = Annotated[
    DecimalMark | None, typer.Option("--decimal", help="What marks decimals in a table.", rich_help_panel=_PANEL)
]
SheetHints = Annotated[
    list[str] | None, typer.Option("--sheet", help="Read this sheet of a workbook. Repeatable.", rich_help_panel=_PANEL)
]
ColumnHints = Annotated[
    list[str] | None,
    typer.Option(
        "--column",
        metavar="HEADER=MEANING",
        help="Read a column as another header, such as 'RAM=memory (GiB)', or as ignore. Repeatable.",
        rich_help_panel=_PANEL,
    ),
]


def hints_from(
    form: FileFormat | None,
    encoding: str | None,
    decimal: DecimalMark | None,
    sheets: Sequence[str] | None,
    columns: Sequence[str] | None,
    on_row: Callable[[int], object],
) -> Hints:
    meanings = {}
    for pair in columns or ():
        header, _, meaning = map(str.strip, pair.rpartition("="))
        if not header or not meaning:
            raise Invalid(f"--column: {shown(pair)} is not HEADER=MEANING, such as 'RAM=memory (GiB)' or Notes=ignore")
        meanings[header] = meaning
    return Hints(form, encoding, decimal, tuple(sheets or ()), meanings, on_row)


def show_reading(inventory: Inventory, *, by_column: bool) -> None:
    for note in inventory.notes:
        output.say(note)
    if by_column and inventory.columns:
        several = len({column.source for column in inventory.columns}) > 1
        output.say()
        output.print_table(
            ["FILE", "COLUMN", "READ AS", "FIRST VALUE"],
            (
                [source if several else "", header, meaning, example[:_EXAMPLE_CHARS]]
                for source, header, meaning, example in inventory.columns
            ),
            optional=["FILE"],
        )
        output.say()


def adopt(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="A table or list of id, host and resources, or kubectl's pods; - is standard input."
        ),
    ],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show how each column is read, and what fits.")] = False,
    partial: Annotated[bool, typer.Option("--partial", help="Adopt what fits, even if some does not.")] = False,
    file_format: FormatHint = None,
    encoding: EncodingHint = None,
    decimal: DecimalHint = None,
    sheets: SheetHints = None,
    columns: ColumnHints = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Book work that already runs, on its present hosts and GPUs. If any does not fit, none is stored.

    Example: kubectl get pods -A -o json | ringyard adopt -
    """
    from ringyard.inventory.adopting import ADOPTED, REFUSED, STANDING, send_work
    from ringyard.inventory.files import check_work, read_work
    from scheduler.model.names import DEFAULT_TENANT

    settings = settings_from(url, timeout)
    with output.progress("Reading rows") as advance:
        inventory = read_work(files, hints_from(file_format, encoding, decimal, sheets, columns, advance))
    check_work(inventory)
    with output.progress("Checking work", len(inventory.work)) as advance:
        results = send_work(settings, inventory.work, advance, dry_run=True)
    stores = not dry_run and (partial or all(result.outcome != REFUSED for result in results))
    if stores:
        fitting = [result.entry for result in results if result.outcome == ADOPTED]
        with output.progress("Adopting", len(fitting)) as advance:
            try:
                booked = send_work(settings, fitting, advance, dry_run=False)
            except RingyardError as error:
                error.add_note("a part of the work may be stored, and adopting it again is safe")
                raise
        results = [result for result in results if result.outcome != ADOPTED] + booked
    tally = Counter(result.outcome for result in results)
    items = [
        {"tenant": DEFAULT_TENANT}
        | {key: entry.document[key] for key in ("id", "tenant", "host") if key in entry.document}
        | {"outcome": outcome, "place": entry.place, "detail": detail or None}
        for entry, outcome, detail in results
    ]
    if form is Format.JSON:
        output.print_json({"stored": stores, "work": items})
    else:
        show_reading(inventory, by_column=dry_run)
        if tally[REFUSED]:
            keys = ("id", "tenant", "place", "detail")
            refused = ([item[key] for key in keys] for item in items if item["outcome"] == REFUSED)
            output.print_table(["REFUSED", "TENANT", "AT", "WHY"], refused)
        if stores or dry_run:
            before = f"; {tally[STANDING]:,} stood already" if tally[STANDING] else ""
            output.say(f"{'Adopted' if stores else 'Would adopt'} {tally[ADOPTED]:,} of {len(results):,}{before}.")
    if tally[REFUSED]:
        remedy = "" if stores or partial else ", so nothing is stored; correct the files or the hosts, or add --partial"
        output.complain(f"{tally[REFUSED]:,} of {len(results):,} cannot be adopted{remedy}")
        raise typer.Exit(ExitStatus.FAILED)


if TYPE_CHECKING:
    from ringyard.inventory.importing import StoredHost
    from scheduler.model.pools import PoolSpec


class ExportFormat(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    YAML = "yaml"
    JSON = "json"


def register(app: typer.Typer) -> None:
    app.command("import")(import_files)
    app.command()(export)
    app.command()(adopt)


def import_files(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...", help="CSV, TSV, xlsx, YAML, JSON, kubectl's nodes or Slurm's; - is standard input."
        ),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show how each column is read, and what would change.")
    ] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Drop from each listed host and pool whatever the files do not give it.")
    ] = False,
    prune: Annotated[bool, typer.Option("--prune", help="Remove idle hosts that the files do not list.")] = False,
    max_prune: Annotated[
        int | None, typer.Option(min=0, help="Let --prune remove this many, even if the files lack most hosts.")
    ] = None,
    file_format: FormatHint = None,
    encoding: EncodingHint = None,
    decimal: DecimalHint = None,
    sheets: SheetHints = None,
    columns: ColumnHints = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Create hosts and pools from files, or change what the files name. One bad row stores nothing.

    Example: ringyard import hosts.csv --dry-run
    """
    from ringyard.cli.import_report import as_json, report
    from ringyard.inventory.files import check_inventory, read_inventory
    from ringyard.inventory.importing import plan_changes, plan_pruning, pruning_objection, store

    if max_prune is not None and not prune:
        raise Invalid("--max-prune: has no effect without --prune")
    with output.progress("Reading rows") as advance:
        hints = hints_from(file_format, encoding, decimal, sheets, columns, advance)
        inventory = read_inventory(files, hints)
    with output.progress("Checking hosts", len(inventory.hosts)) as advance:
        specs = check_inventory(inventory, advance)
    with connect(url, timeout) as client:
        try:
            (hosts, pools), compared = _read_cluster(client), True
        except Unavailable:
            if prune or not dry_run:
                raise
            (hosts, pools), compared = ({}, {}), False
            inventory.notes.append("No cluster answers at --url or RINGYARD_URL, so everything is shown as new.")
        changes = plan_changes(inventory, specs, hosts, pools, replace=replace)
        if prune:
            plan_pruning(changes, specs[0], hosts)
        objection = pruning_objection(changes, hosts, max_prune)
        if not dry_run and not objection:
            with output.progress("Storing", len(changes.hosts) + len(changes.pools) + len(changes.remove)) as advance:
                store(client, changes, hosts, advance)
    if dry_run or not objection:
        if form is Format.JSON:
            output.print_json(as_json(inventory, changes if compared else None))
        else:
            report(inventory, changes, dry_run=dry_run, objected=bool(objection))
    if objection:
        raise Invalid(f"{objection}; nothing was changed")


def export(
    file: Annotated[
        Path, typer.Argument(metavar="[FILE]", help="Its suffix picks the format; - is standard output.")
    ] = STANDARD_INPUT,
    file_format: Annotated[
        ExportFormat | None, typer.Option("--format", help="Whatever the suffix says; csv for standard output.")
    ] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Save the hosts and pools in a file that imports again, and is safe to open in a spreadsheet.

    Example: ringyard export hosts.xlsx
    """
    from ringyard.cli.import_report import counts_text
    from ringyard.inventory.exporting import exported, save
    from ringyard.inventory.importing import host_document, pool_document

    piped = file == STANDARD_INPUT
    form = FileFormat(file_format) if file_format else FileFormat.CSV if piped else format_by_suffix(file)
    if form is None or form is FileFormat.SLURM:
        raise Invalid(f"{file}: end its name in .csv, .tsv, .xlsx, .yaml or .json, or give --format")
    if piped and form is FileFormat.XLSX and sys.stdout.isatty():
        raise Invalid("a workbook cannot be shown on a terminal; name a FILE")
    with connect(url, timeout) as client:
        hosts, pools = _read_cluster(client)
    with output.progress("Writing"):
        data = exported(
            [
                host_document(hosts[name].spec) | ({} if hosts[name].ready else {"cordoned": True})
                for name in sorted(hosts, key=output.natural_order)
            ],
            [pool_document(pools[name]) for name in sorted(pools, key=output.natural_order)],
            form,
        )
    if piped:
        sys.stdout.buffer.write(data)
    else:
        save(file, data)
        output.say(f"Exported {counts_text(len(hosts), len(pools))} to {file}.")


def _read_cluster(client: Client) -> tuple[dict[str, "StoredHost"], dict[str, "PoolSpec"]]:
    from ringyard.inventory.importing import stored_host, stored_pool

    hosts = {}
    with output.progress("Reading the cluster") as advance:
        for host in client.list_hosts():
            hosts[host.name] = stored_host(host)
            advance(1)
    return hosts, {pool.name: stored_pool(pool) for pool in client.list_pools()}
