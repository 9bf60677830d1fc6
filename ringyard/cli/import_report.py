"""What an import says of its files and its changes."""

from collections.abc import Iterator
from typing import Any

from ringyard.cli import importing, output
from ringyard.inventory.entries import Inventory
from ringyard.inventory.importing import Changes, Edit
from scheduler.model.amounts import from_thousandths, parse_amounts, parse_ratio, to_numbers

_ROWS_SHOWN = 50  # Of each kind of change.


def report(inventory: Inventory, changes: Changes, *, dry_run: bool, objected: bool) -> None:
    importing.show_reading(inventory, by_column=dry_run)
    edits: list[Edit[Any]] = [*changes.hosts, *changes.pools]
    new = sum(edit.old is None for edit in edits)
    if dry_run and (rows := list(_rows(changes))):
        output.print_table(["CHANGE", "KIND", "NAME", "DETAILS"], rows)
        output.say()
    elif changes.keep:
        for reason in sorted(set(changes.keep.values())):
            names = output.some_of(name for name in changes.keep if changes.keep[name] == reason)
            output.say(f"Kept, as {reason}: {names}")
    tally = {"changed": len(edits) - new, "unchanged": changes.unchanged, "cordoned": len(changes.cordon)}
    tally |= {"uncordoned": len(changes.uncordon), "removed": len(changes.remove)}
    parts = [f"{count:,} {word}" for word, count in tally.items() if count]
    details = f": {', '.join([f'{new:,} new', *parts])}" if parts else ""
    if not objected:
        counts = counts_text(len(inventory.hosts), len(inventory.pools))
        output.say(f"{'Would import' if dry_run else 'Imported'} {counts}{details}.")


def _rows(changes: Changes) -> Iterator[list[str]]:
    for kind, edits in (("host", changes.hosts), ("pool", changes.pools)):
        for change, some in (("add", [e for e in edits if not e.old]), ("change", [e for e in edits if e.old])):
            for edit in some[:_ROWS_SHOWN]:
                details = "; ".join(edit.differences()) if edit.old else _description(edit.entry.document)
                yield [change, kind, edit.new.name, details]
            yield from _more(change, kind, len(some))
    named = {"cordon": changes.cordon, "uncordon": changes.uncordon, "remove": changes.remove}
    for change, names in (named | {"keep": list(changes.keep)}).items():
        yield from ([change, "host", name, changes.keep.get(name, "")] for name in names[:_ROWS_SHOWN])
        yield from _more(change, "host", len(names))


def _more(change: str, kind: str, count: int) -> list[list[str]]:
    return [[change, kind, "...", f"{count - _ROWS_SHOWN:,} more, which -o json lists"]] * (count > _ROWS_SHOWN)


def _description(written: dict[str, Any]) -> str:
    document = _in_numbers(written)
    parts = {
        "reserved": output.amounts_text(document.get("reserved", {})),
        "overcommit": output.amounts_text(document.get("overcommit", {})),
        "cells": len(document.get("cells", ())),
        "labels": output.labels_text(document.get("labels", {})),
        "images": ",".join(document.get("images", ())),
        "where": output.selector_text(document.get("where", "")),
    }
    return "; ".join([output.amounts_text(document["resources"]), *(f"{k} {v}" for k, v in parts.items() if v)])


def as_json(inventory: Inventory, changes: Changes | None) -> dict[str, object]:
    def edited(edits: list[Edit[Any]]) -> dict[str, object]:
        return {
            "added": [edit.new.name for edit in edits if edit.old is None],
            "changed": {edit.new.name: edit.differences() for edit in edits if edit.old},
        }

    hosts = [_in_numbers(host.document) | ({"cordoned": True} if host.cordoned else {}) for host in inventory.hosts]
    return {
        "hosts": hosts,
        "pools": [_in_numbers(pool.document) for pool in inventory.pools],
        "columns": [column._asdict() for column in inventory.columns],
        "notes": inventory.notes,
        "changes": changes
        and {
            "hosts": edited(changes.hosts)
            | {"cordoned": changes.cordon, "uncordoned": changes.uncordon}
            | {"removed": changes.remove, "kept": changes.keep},
            "pools": edited(changes.pools),
        },
    }


def counts_text(hosts: int, pools: int) -> str:
    parts = [output.counted(hosts, "host")] * bool(hosts or not pools) + [output.counted(pools, "pool")] * bool(pools)
    return " and ".join(parts)


def _in_numbers(document: dict[str, Any]) -> dict[str, Any]:
    """The document with its amounts as the API's replies give them, however the file spelled them."""
    plain = dict(document)
    for field in ("resources", "reserved"):
        if field in plain:
            plain[field] = to_numbers(parse_amounts(plain[field], field))
    if cells := plain.get("cells"):
        plain["cells"] = [to_numbers(parse_amounts(cell, "cells")) for cell in cells]
    if ratios := plain.get("overcommit"):
        plain["overcommit"] = {name: from_thousandths(parse_ratio(ratio, name)) for name, ratio in ratios.items()}
    return plain
