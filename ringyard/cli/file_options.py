"""The options that settle how a file is read, and the report of how it was."""

from collections.abc import Callable, Sequence
from typing import Annotated

import typer

from ringyard.cli import output
from ringyard.inventory.entries import Inventory
from ringyard.inventory.hints import DecimalMark, FileFormat, Hints
from scheduler.errors import Invalid
from scheduler.names import shown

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
