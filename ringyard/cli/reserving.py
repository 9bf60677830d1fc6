"""The commands for the calendar. They take and show times in the machine's own zone."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from operator import attrgetter
from typing import Annotated

import typer

from ringyard import Reservation
from ringyard.cli import options, output
from ringyard.cli.listing import ListFormat, Listing, ListOutput, ListTable, Selector, Watch, selector_text
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, shown

_UNITS = (("d", 86_400), ("h", 3_600), ("m", 60), ("s", 1))
_MOST_NAMED = 10


def register(app: typer.Typer) -> None:
    for command in (reserve, reservations):
        app.command()(command)


def reserve(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The reservation. One of this name is replaced.")],
    hosts: Annotated[
        list[str] | None, typer.Argument(metavar="[HOST]...", help="Its hosts.", autocompletion=options.host_names)
    ] = None,
    where: Annotated[
        list[str] | None,
        typer.Option("--where", "--selector", "-l", metavar="SELECTOR", help="Or the hosts with these labels."),
    ] = None,
    everywhere: Annotated[bool, typer.Option("--all", help="Or every host.")] = False,
    count: Annotated[int | None, typer.Option(min=1, help="Take only so many of them, chosen now.")] = None,
    start: Annotated[str | None, typer.Option(metavar="TIME", help="Such as '2027-01-05 02:00' or +2h; now.")] = None,
    end: Annotated[str | None, typer.Option(metavar="TIME", help="Likewise; never by default.")] = None,
    length: Annotated[str | None, typer.Option("--for", metavar="DURATION", help="In place of --end.")] = None,
    every: Annotated[str | None, typer.Option(metavar="DURATION", help="Repeat it, such as every 7d.")] = None,
    tenant: Annotated[list[str] | None, typer.Option(help="Who gets the hosts. Repeatable; nobody by default.")] = None,
    reason: Annotated[str, typer.Option(help="Shown with its hosts, and by `explain`.")] = "",
    delete: Annotated[bool, typer.Option("--delete", help="Cancel it, or end it now.")] = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Keep hosts for maintenance or for some tenants, now or later. Times without a zone are local.

    Example: ringyard reserve switch --where rack=b0 --start '2027-01-05 02:00' --for 4h
    """
    if delete:
        if any((hosts, where, everywhere, count, start, end, length, every, tenant, reason)):
            raise Invalid("--delete takes only the reservation's name")
        with connect(url, timeout) as client:
            client.delete_reservation(name)
        output.print_json({"deleted": name}) if form is Format.JSON else output.say(f"Deleted the reservation {name}.")
        return
    selector, (first, last) = _selector(hosts, where, everywhere, count), _times(start, end, length)
    with connect(url, timeout) as client:
        for host in hosts or ():  # A misspelt name would leave the real host in use.
            client.get_host(host)
        made = client.put_reservation(
            name, where=selector, count=count, start=first, end=last, every=every, tenants=tenant or (), reason=reason
        )
    if form is Format.JSON:
        output.print_json(made.raw)
    else:
        _describe(made)


def reservations(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these, with the work that overlaps them.")
    ] = None,
    watch: Watch = False,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: ListOutput = ListFormat.TABLE,
) -> None:
    """List the maintenance windows, loans and advance reservations, the next first.

    Example: ringyard reservations switch
    """
    named = [check_name(name, "NAME") for name in dict.fromkeys(names or ())]
    with connect(url, timeout) as client:

        def read() -> list[Reservation]:
            found = map(client.get_reservation, named) if named else client.list_reservations()
            return sorted(found, key=lambda each: (each.next_start is None, each.next_start or each.start))

        none = "Nothing is reserved. `ringyard reserve` takes hosts out, or lends them."
        Listing(read, attrgetter("name"), _table, none).show(form, watch)


def parse_time(text: str, option: str, now: datetime) -> datetime:
    """An ISO 8601 time, which is local unless it has a zone; or `now`; or a duration from now, as in +2h."""
    text = text.strip()
    if text == "now" or text.startswith("+"):
        return now + timedelta(seconds=0 if text == "now" else parse_duration(text[1:], option))
    try:
        time = datetime.fromisoformat(text)
        earlier, later = (time.replace(fold=fold).astimezone() for fold in (0, 1))
    except (ValueError, OverflowError, OSError):
        raise Invalid(
            f"{option}: {shown(text)} is not a time; write it like '2027-01-05 02:00', 2027-01-05T02:00Z or +2h"
        ) from None
    if earlier != later:
        raise Invalid(
            f"{option}: the clocks change then, so {shown(text)} comes twice or never; add a zone, "
            f"as in {earlier.isoformat(timespec='minutes')}"
        )
    return earlier


def _times(start: str | None, end: str | None, length: str | None) -> tuple[datetime | None, datetime | None]:
    if end is not None and length is not None:
        raise Invalid("give either --end or --for")
    now = datetime.now(UTC)
    first = None if start in (None, "now") else parse_time(start or "", "--start", now)
    if length is not None:
        return first, (first or now) + timedelta(seconds=parse_duration(length, "--for"))
    return first, None if end is None else parse_time(end, "--end", now)


def _selector(
    hosts: list[str] | None, where: Selector, everywhere: bool, count: int | None
) -> str | dict[str, list[str]]:
    given = sum(map(bool, (hosts, where, everywhere)))
    if given > 1 or not (given or count):
        raise Invalid("give either hosts' names, --where or --all")
    return {"host": [check_name(host, "HOST") for host in hosts]} if hosts else selector_text(where) or ""


def _describe(made: Reservation) -> None:
    hosts = output.counted(len(made.hosts), "host")
    hosts += f" ({output.some_of(made.hosts, _MOST_NAMED)})" if made.hosts else ""
    times = f"from {output.local_time(made.next_start or made.start)} "
    times += f"to {output.local_time(made.next_end)}" if made.next_end else "until it is deleted"
    times += f", every {_period(made.every)}" if made.every else ""
    output.say(f"{made.name} keeps {hosts} for {_holder(made)}, {times}.")
    if not made.hosts:
        output.complain("no host matches yet")
    if made.overlapping:
        count = output.counted(len(made.overlapping), "request")
        output.say(f"{count} cannot be evicted, and may still be there: {_overlapping(made, _MOST_NAMED)}.")


def _table(found: Sequence[Reservation]) -> ListTable:
    headers = ["NAME", "STATE", "FOR", "HOSTS", "START", "END", "EVERY", "OVERLAPPING", "REASON"]
    return ListTable(headers, [*map(_row, found)], optional=["EVERY", "OVERLAPPING", "REASON"])


def _row(each: Reservation) -> list[str]:
    end = each.next_end or each.end
    return [
        each.name,
        each.state,
        _holder(each),
        output.some_of(each.hosts) if each.count else output.selector_text(each.where) or "all",
        output.local_time(each.next_start or each.start),
        output.local_time(end) if end else "never",
        _period(each.every) if each.every else "",
        _overlapping(each),
        each.reason,
    ]


def _holder(reservation: Reservation) -> str:
    return ",".join(reservation.tenants) or "maintenance"


def _overlapping(reservation: Reservation, most: int = 3) -> str:
    names = (f"{each.tenant}/{each.id}" if each.id else "another tenant's" for each in reservation.overlapping)
    return output.some_of(names, most)


def _period(seconds: float) -> str:
    unit, size = next((each for each in _UNITS if seconds % each[1] == 0), _UNITS[-1])
    return f"{seconds / size:g}{unit}"
