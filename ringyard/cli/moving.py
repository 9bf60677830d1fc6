"""The commands that close hosts and move one request: cordon, uncordon and move."""

from collections.abc import Callable
from typing import Annotated

import typer

from ringyard import Client
from ringyard.cli import completion, movers, output
from ringyard.cli.emptying import defrag, drain
from ringyard.cli.failures import Status
from ringyard.cli.listing import Selector, selector_text
from ringyard.cli.movers import Confirm, Exec, Mover, only_one, printing_problems, say_how_to_finish
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.request_flags import Tenant
from ringyard.cli.wording import natural_order
from scheduler.errors import Invalid
from scheduler.names import check_name, shown

HostNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="[HOST]...", help="The hosts' names.", autocompletion=completion.host_names),
]


def cordon(
    names: HostNames = None,
    selector: Selector = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Place nothing more on these hosts. Their instances stay.

    Example: ringyard cordon h1 h2, or ringyard cordon -l rack=r1
    """
    with connect(url, timeout) as client:
        _set_states(client, client.cordon, _chosen(client, names, selector), form)


def uncordon(
    names: HostNames = None,
    selector: Selector = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Let cordoned or draining hosts take work again.

    Example: ringyard uncordon h1 h2, or ringyard uncordon -l rack=r1
    """
    with connect(url, timeout) as client:
        _set_states(client, client.uncordon, _chosen(client, names, selector), form)


def move(
    id: Annotated[str, typer.Argument(metavar="ID", help="The request.", autocompletion=completion.request_ids)],
    source: Annotated[
        str | None, typer.Option("--from", metavar="HOST", help="Move its instances on this host.")
    ] = None,
    instance: Annotated[
        list[str] | None, typer.Option(metavar="MEMBER/INDEX", help="Move this instance. May be repeated.")
    ] = None,
    target: Annotated[str | None, typer.Option("--to", metavar="HOST", help="Default: the best other host.")] = None,
    command: Exec = None,
    confirm: Confirm = False,
    abort: Annotated[bool, typer.Option("--abort", help="Give up the move that is under way.")] = False,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Claim other hosts for a request's instances; or, with only --confirm or --abort, end the move under way.

    Example: ringyard move web --from h1, and once the work has moved: ringyard move web --confirm
    """
    check_name(id, "ID")
    only_one(command, confirm, abort)
    begins = bool(source or instance or target)
    if begins and abort:
        raise Invalid("--abort ends the whole move; leave out --from, --instance and --to")
    if not (begins or confirm or abort or command):
        raise Invalid("say what moves, with --from, --instance or --to; or end a move with --confirm or --abort")
    named = [_instance(text) for text in instance] if instance else None
    with connect(url, timeout) as client, printing_problems(form):
        request = client.get_request(id, tenant=tenant)
        if begins:
            request = client.move(request, source=source, target=target, instances=named)
        elif not request.moves:
            output.complain(f"request {id} has no move under way")
            raise typer.Exit(Status.FAILED)
        mover = Mover(client, command, confirm, form is Format.JSON)
        if abort:
            client.abort_move(request)
            outcome = None
            if form is Format.TABLE:
                output.say(f"{movers.named(request.tenant, id)}: {movers.ABORTED}: {movers.describe(request)}")
        else:
            outcome = mover.finish(request)
        if form is Format.JSON and outcome != movers.GONE:
            output.print_json(client.get_request(id, tenant=tenant).raw)
        elif outcome == movers.CLAIMED:
            say_how_to_finish(mover)
    if outcome not in (None, movers.CLAIMED, movers.CONFIRMED):
        raise typer.Exit(Status.FAILED)


def _chosen(client: Client, names: list[str] | None, selector: list[str] | None) -> list[str]:
    """All are looked up first, so that a slip in one name changes no host."""
    if bool(names) == bool(selector):
        raise Invalid("give either hosts' names, or --selector")
    if names:
        return [client.get_host(name).name for name in dict.fromkeys([check_name(name, "HOST") for name in names])]
    found = sorted((host.name for host in client.list_hosts(selector=selector_text(selector))), key=natural_order)
    if not found:
        output.complain("no host matches the selector")
        raise typer.Exit(Status.FAILED)
    return found


def _set_states(client: Client, order: Callable[[str], object], names: list[str], form: Format) -> None:
    documents = []
    for name in names:
        order(name)
        host = client.get_host(name)
        documents.append(host.raw)
        if form is Format.TABLE:
            output.say(f"Host {name} is {host.state}{f', and {host.resumes} once it is back' if host.resumes else ''}.")
    if form is Format.JSON:
        output.print_json({"items": documents})


def _instance(text: str) -> tuple[str, int]:
    member, _, index = text.rpartition("/")
    if not (index.isascii() and index.isdigit() and len(index) < 10):
        raise Invalid(f"--instance: {shown(text)} is not MEMBER/INDEX, such as main/0")
    return member or "main", int(index)


def register(app: typer.Typer) -> None:
    for each in (cordon, uncordon, move, drain, defrag):
        app.command()(each)
