"""The commands that edit hosts: cordon, uncordon and label."""

from collections.abc import Callable, Iterable
from typing import Annotated

import typer

from ringyard import Client, Host
from ringyard.cli import options, output
from ringyard.cli.failures import ExitStatus
from ringyard.cli.listing import Selector, selector_text
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.output import natural_order
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, shown

HostNames = Annotated[
    list[str] | None,
    typer.Argument(metavar="[HOST]...", help="The hosts' names.", autocompletion=options.host_names),
]
Reason = Annotated[str | None, typer.Option(help="Why. It is shown with the host, and by explain.")]
Gpus = Annotated[
    list[int] | None, typer.Option("--gpu", min=0, metavar="NUMBER", help="Only this device. May be repeated.")
]


def cordon(
    names: HostNames = None,
    selector: Selector = None,
    reason: Reason = None,
    gpus: Gpus = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Place nothing more on these hosts, or on one of their GPUs. Their instances stay.

    Example: ringyard cordon -l rack=r1, or ringyard cordon h1 --gpu 3 --reason "ECC errors"
    """
    with connect(url, timeout) as client:

        def edit(name: str) -> Host:
            client.cordon(name, reason=reason, gpus=gpus or None)
            return client.get_host(name)

        _report(map(edit, _chosen(client, names, selector)), _condition, form)


def uncordon(
    names: HostNames = None,
    selector: Selector = None,
    gpus: Gpus = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Let cordoned or draining hosts take work again, or one of their GPUs.

    Example: ringyard uncordon h1 h2, or ringyard uncordon h1 --gpu 3
    """
    with connect(url, timeout) as client:

        def edit(name: str) -> Host:
            client.uncordon(name, gpus=gpus or None)
            return client.get_host(name)

        _report(map(edit, _chosen(client, names, selector)), _condition, form)


def label(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[HOST]... KEY=VALUE... KEY-...",
            help="The hosts, and then the labels to set and to remove.",
            autocompletion=options.host_names,
        ),
    ],
    selector: Selector = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Set and remove labels of hosts. Their other labels and their instances stay.

    Example: ringyard label h1 rack=r2 spot-, or ringyard label -l rack=r1 block=b1
    """
    names, changes = _hosts_and_changes(words, by_selector=bool(selector))
    with connect(url, timeout) as client:
        edited = (client.label_host(name, changes) for name in _chosen(client, names, selector))
        _report(edited, lambda host: f"has {output.labels_text(host.labels) or 'no labels'}", form)


def _hosts_and_changes(words: list[str], *, by_selector: bool) -> tuple[list[str], dict[str, str | None]]:
    names, changes = list[str](), dict[str, str | None]()
    for word in words:
        key, sets, value = word.partition("=")
        if sets or (word.endswith("-") and (names or by_selector)):  # The first host's name may end in a dash.
            key = key if sets else word[:-1]
            if key in changes:
                raise Invalid(f"the label {shown(key)} is given twice")
            changes[key] = value if sets else None
        elif changes:
            raise Invalid(f"{shown(word)} is neither KEY=VALUE nor KEY-; the hosts come first")
        else:
            names.append(word)
    if not changes:
        raise Invalid("give a label to set as KEY=VALUE, or one to remove as KEY-")
    return names, changes


def _chosen(client: Client, names: list[str] | None, selector: list[str] | None) -> list[str]:
    """All are looked up first, so that a slip in one name changes no host."""
    if bool(names) == bool(selector):
        raise Invalid("give either hosts' names, or --selector")
    if names:
        return [client.get_host(name).name for name in dict.fromkeys([check_name(name, "HOST") for name in names])]
    found = sorted((host.name for host in client.list_hosts(selector=selector_text(selector))), key=natural_order)
    if not found:
        output.complain("no host matches the selector")
        raise typer.Exit(ExitStatus.FAILED)
    return found


def _condition(host: Host) -> str:
    later = f", and {host.resumes} once it is back" if host.resumes else ""
    gpus = ", ".join(str(each.gpu) for each in host.gpu_cordons)
    return f"is {host.state}{later}" + (f", with GPU {gpus} cordoned" if gpus else "")


def _report(edited: Iterable[Host], describe: Callable[[Host], str], form: Format) -> None:
    """Each line is printed as its host is edited, so a failure leaves a record of what was done."""
    if form is Format.JSON:
        output.print_json({"items": [host.raw for host in edited]})
        return
    for host in edited:
        output.say(f"Host {host.name} {describe(host)}.")


def register(app: typer.Typer) -> None:
    for each in (cordon, uncordon, label):
        app.command()(each)
