"""The command that enters running work into the ledger."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ringyard import RingyardError
from ringyard.cli import file_options, output
from ringyard.cli.failures import Status
from ringyard.cli.file_options import ColumnHints, DecimalHint, EncodingHint, FormatHint, SheetHints
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, settings_from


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
    from ringyard.inventory.checks import check_work
    from ringyard.inventory.files import read_work
    from scheduler.names import DEFAULT_TENANT

    settings = settings_from(url, timeout)
    with output.progress("Reading rows") as advance:
        inventory = read_work(files, file_options.hints_from(file_format, encoding, decimal, sheets, columns, advance))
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
        file_options.show_reading(inventory, by_column=dry_run)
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
        raise typer.Exit(Status.FAILED)
