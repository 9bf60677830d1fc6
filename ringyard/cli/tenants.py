"""The commands that show and change tenants."""

from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

import typer

from ringyard.api.tenants import HostClass, Tenant
from ringyard.cli import output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.queueing import amounts_of
from scheduler.model.errors import Invalid
from scheduler.model.names import shown
from scheduler.model.selectors import parse_selector, selector_text

_NONE = "none"
_HEADERS = ["NAME", "WEIGHT", "MAX PRIORITY", "MIN RUNTIME", "GUARANTEED", "QUOTA", "USED", "BORROWED"]
_ONLY_IF_FILLED = ["MIN RUNTIME", "GUARANTEED", "BORROWED"]


def register(app: typer.Typer) -> None:
    for command in (tenants, tenant):
        app.command()(command)


def tenants(url: Url = DEFAULT_URL, timeout: Timeout = DEFAULT_TIMEOUT, form: Output = Format.TABLE) -> None:
    """Show the tree of tenants, with what each is guaranteed, uses and borrows.

    Example: ringyard tenants -o json
    """
    with connect(url, timeout) as client:
        found = list(client.list_tenants())
    if form is Format.JSON:
        output.print_json_list(each.raw for each in found)
    elif not found:
        output.hint("No tenant has a quota or a weight. Set one with `ringyard tenant NAME cpu=100`.")
    else:
        output.print_table(_HEADERS, _tree_rows(found), _ONLY_IF_FILLED)


def tenant(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The tenant.")],
    caps: Annotated[
        list[str] | None, typer.Argument(metavar="[RESOURCE=AMOUNT]...", help="Caps to set; `none` lifts one.")
    ] = None,
    guarantee: Annotated[
        list[str] | None,
        typer.Option(metavar="RESOURCE=AMOUNT", help="Room that it can always get back; `none` drops it. Repeatable."),
    ] = None,
    where: Annotated[
        str | None, typer.Option(metavar="SELECTOR", help="Set the caps and guarantees for this class of hosts only.")
    ] = None,
    parent: Annotated[str | None, typer.Option(metavar="NAME", help="The tenant above it; '' for none.")] = None,
    weight: Annotated[str | None, typer.Option(help="Its part in fair share, beside the usual 1.")] = None,
    max_priority: Annotated[
        int | None, typer.Option(min=0, help="The highest priority that its tokens may give.")
    ] = None,
    min_runtime: Annotated[
        str | None, typer.Option(metavar="DURATION", help="How long its work runs before it may be evicted.")
    ] = None,
    delete: Annotated[bool, typer.Option("--delete", help="Drop all its settings.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show a tenant, or change its settings. What is not named stays, and a lower cap evicts nothing.

    Example: ringyard tenant ci cpu=100 memory=400Gi --guarantee cpu=40 --weight 2
    """
    named: dict[str, Any] = {
        "parent": parent,
        "weight": None if weight is None else _weight(weight),
        "max_priority": max_priority,
    }
    settings = {field: value for field, value in (named | {"min_runtime": min_runtime}).items() if value is not None}
    if delete and (caps or guarantee or settings):
        raise Invalid("--delete takes no caps or other settings")
    if where is not None and not (caps or guarantee):
        raise Invalid("--where needs caps or a --guarantee")
    changes = {"quota": amounts_of(caps or []), "guarantee": amounts_of(guarantee or [])}
    with connect(url, timeout) as client:
        if delete:
            client.delete_tenant(name)
        elif caps or guarantee or settings:
            edited: dict[str, Any] = _edited(client.get_tenant(name), changes, where) | settings
            client.put_tenant(name, **edited)
        now = client.get_tenant(name)
    if form is Format.JSON:
        output.print_json(now.raw)
        return
    terms = [
        f"part of {now.parent}" if now.parent else "",
        f"weight {now.weight}",
        f"priority up to {now.max_priority}" if now.max_priority else "",
        f"runs at least {now.min_runtime:g}s" if now.min_runtime else "",
    ]
    output.say(f"Tenant {name}: {', '.join(filter(None, terms))}, {_use_text(now)}.")
    for each in now.classes:
        output.say(f"On {_where_text(each)}: {_use_text(each)}.")


def _edited(old: Tenant, changes: Mapping[str, Mapping[str, str]], where: str | None) -> dict[str, Any]:
    """Its settings, with these changes to its amounts, or to those of one class."""

    def terms(of: Tenant | HostClass) -> dict[str, Any]:
        return {"quota": of.quota, "guarantee": of.guarantee}

    own, classes = terms(old), {_where_text(each): terms(each) for each in old.classes}
    target = own if where is None else classes.setdefault(selector_text(parse_selector(where, "--where")), {})
    for field, amounts in changes.items():
        target[field] = {name: each for name, each in {**target.get(field, {}), **amounts}.items() if each != _NONE}
    return own | {
        "classes": [{"where": text, **each} for text, each in classes.items() if any(each.values())],
        "parent": old.parent,
        "weight": old.weight,
        "max_priority": old.max_priority,
        "min_runtime": old.min_runtime,
    }


def _tree_rows(found: Sequence[Tenant]) -> Iterator[list[object]]:
    """Children follow their parent, indented. A parent that is not listed has a row with only its name."""
    by_name, children = {each.name: each for each in found}, dict[str | None, list[str]]()
    for each in found:
        children.setdefault(each.parent, []).append(each.name)

    def rows(name: str, indent: str) -> Iterator[list[object]]:
        if each := by_name.pop(name, None):
            shelter = f"{each.min_runtime:g}s" if each.min_runtime else ""
            yield [indent + name, each.weight, each.max_priority, shelter, *_amount_cells(each)]
            for one in each.classes:
                yield [f"{indent}  ({_where_text(one)})", "", "", "", *_amount_cells(one)]
        else:
            yield [name, *[""] * (len(_HEADERS) - 1)]
        for child in children.pop(name, ()):
            yield from rows(child, indent + "  ") if child in by_name else ()

    for name in sorted([*children.get(None, ()), *(each for each in children if each and each not in by_name)]):
        yield from rows(name, "")
    while by_name:  # Those on a cycle, which only a damaged store can have.
        yield from rows(next(iter(by_name)), "")


def _amount_cells(of: Tenant | HostClass) -> list[str]:
    return [output.amounts_text(each) for each in (of.guarantee_in_force, of.quota, of.used, of.borrowed)]


def _use_text(of: Tenant | HostClass) -> str:
    guaranteed, cap, used, borrowed = _amount_cells(of)
    parts = [guaranteed and f"guaranteed {guaranteed}", f"quota {cap or _NONE}", f"uses {used or 'nothing'}"]
    return ", ".join(filter(None, [*parts, borrowed and f"borrows {borrowed}"]))


def _where_text(each: HostClass) -> str:
    return selector_text(parse_selector(each.where, "where"))


def _weight(text: str) -> Decimal:
    try:
        if (weight := Decimal(text)).is_finite():
            return weight
    except InvalidOperation:
        pass
    raise Invalid(f"--weight: {shown(text)} is not a number")
