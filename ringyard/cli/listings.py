"""Print a list once, as a table, names or JSON; or go on printing what changes in it."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Generic, NoReturn, TypeVar

import typer

from ringyard import Unavailable
from ringyard.api.replies import Document
from ringyard.cli import output
from ringyard.cli.options import PANEL
from ringyard.client import wire

Item = TypeVar("Item", bound=Document)


class ListFormat(StrEnum):
    TABLE = "table"
    JSON = "json"
    NAME = "name"


ListOutput = Annotated[ListFormat, typer.Option("--output", "-o", help="How to print the list.", rich_help_panel=PANEL)]
Watch = Annotated[
    bool, typer.Option("--watch", "-w", help="Go on, and print each row that changes.", rich_help_panel=PANEL)
]

_LEAST_PAUSE_SECONDS = 1.0
_PAUSE_PER_SECOND_OF_READING = 4
"""A watcher of a very long list must not keep a replica busy."""


@dataclass(frozen=True)
class Table:
    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    optional: Sequence[str] = ()


@dataclass(frozen=True)
class Listing(Generic[Item]):
    read: Callable[[], list[Item]]
    name: Callable[[Item], str]
    table: Callable[[Sequence[Item]], Table]
    when_empty: str
    tenant: Callable[[Item], str] | None = None
    """For items whose names are unique only within a tenant."""

    def show(self, form: ListFormat, watch: bool) -> None:
        if watch:
            self._watch(form)
        items = self.read()
        if form is ListFormat.JSON:
            output.print_json_list(item.raw for item in items)
        elif items:
            self._print(items, form, output.Columns())
        else:
            output.hint(self.when_empty)

    def _watch(self, form: ListFormat) -> NoReturn:
        shown: dict[tuple[str, str], Item] = {}
        columns, items, pause = output.Columns(), self.read(), _LEAST_PAUSE_SECONDS
        if not items:
            output.hint(self.when_empty)
        while True:
            now = {(self.tenant(item) if self.tenant else "", self.name(item)): item for item in items}
            if changed := [item for key, item in now.items() if key not in shown or shown[key].raw != item.raw]:
                self._print(changed, form, columns, among=items)
            for tenant, name in sorted(shown.keys() - now.keys()):
                _print_gone(tenant, name, form)
            sys.stdout.flush()
            shown = now
            time.sleep(pause)
            items, seconds = self._read_through_outages()
            pause = max(_LEAST_PAUSE_SECONDS, _PAUSE_PER_SECOND_OF_READING * seconds)

    def _read_through_outages(self) -> tuple[list[Item], float]:
        complained = False
        while True:
            began = time.monotonic()
            try:
                with output.without_progress():
                    return self.read(), time.monotonic() - began
            except Unavailable as error:
                if not complained:
                    output.complain(f"{error.detail}; still watching")
                complained = True
                time.sleep(_LEAST_PAUSE_SECONDS)

    def _print(
        self, items: Sequence[Item], form: ListFormat, columns: output.Columns, among: Sequence[Item] | None = None
    ) -> None:
        """The whole list, `among`, decides the columns."""
        if form is ListFormat.TABLE:
            whole, wanted = among or items, set(map(id, items))
            table = self.table(whole)
            columns.print(table.headers, table.rows, table.optional, only=[id(item) in wanted for item in whole])
            return
        for item in items:
            output.say(self.name(item) if form is ListFormat.NAME else wire.encode(item.raw).decode())


def _print_gone(tenant: str, name: str, form: ListFormat) -> None:
    if form is ListFormat.JSON:
        output.say(wire.encode({"gone": name} | ({"tenant": tenant} if tenant else {})).decode())
    elif form is ListFormat.TABLE:
        output.say(f"{name} is gone" if tenant in ("", "default") else f"{name} of {tenant} is gone")
