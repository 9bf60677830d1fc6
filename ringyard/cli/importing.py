"""The commands import and export. They load the readers late, so that other commands start quickly."""

import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ringyard import Client, Unavailable
from ringyard.cli import adopting, file_options, output, wording
from ringyard.cli.file_options import ColumnHints, DecimalHint, EncodingHint, FormatHint, SheetHints
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.inventory.hints import FileFormat, format_by_suffix
from ringyard.inventory.text import STANDARD_INPUT
from scheduler.errors import Invalid

if TYPE_CHECKING:
    from ringyard.inventory.stored import StoredHost
    from scheduler.shared import PoolSpec


class ExportFormat(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    YAML = "yaml"
    JSON = "json"


def register(app: typer.Typer) -> None:
    app.command("import")(import_files)
    app.command()(export)
    app.command()(adopting.adopt)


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
    from ringyard.inventory.changes import plan_changes, plan_pruning, pruning_objection
    from ringyard.inventory.checks import check_inventory
    from ringyard.inventory.files import read_inventory
    from ringyard.inventory.storing import store

    if max_prune is not None and not prune:
        raise Invalid("--max-prune: has no effect without --prune")
    with output.progress("Reading rows") as advance:
        hints = file_options.hints_from(file_format, encoding, decimal, sheets, columns, advance)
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
    from ringyard.inventory.stored import host_document, pool_document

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
                for name in sorted(hosts, key=wording.natural_order)
            ],
            [pool_document(pools[name]) for name in sorted(pools, key=wording.natural_order)],
            form,
        )
    if piped:
        sys.stdout.buffer.write(data)
    else:
        save(file, data)
        output.say(f"Exported {counts_text(len(hosts), len(pools))} to {file}.")


def _read_cluster(client: Client) -> tuple[dict[str, "StoredHost"], dict[str, "PoolSpec"]]:
    from ringyard.inventory.stored import stored_host, stored_pool

    hosts = {}
    with output.progress("Reading the cluster") as advance:
        for host in client.list_hosts():
            hosts[host.name] = stored_host(host)
            advance(1)
    return hosts, {pool.name: stored_pool(pool) for pool in client.list_pools()}
