"""The commands that explain an answer: plan, explain and capacity. None of them changes anything."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated

import typer

from ringyard import Explanation, HostVerdict, MemberRoom, Wish
from ringyard.api.explain import PolicyStep
from ringyard.cli import options, output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.placing import File, RequestFlags, show_placement, show_victims, showing_problems, with_request_flags
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, shown

Budget = Annotated[str | None, typer.Option(help="How long the cluster may search. 10s if not given.")]

_REQUEST_SUFFIXES = (".yaml", ".yml", ".json", ".gz")
_NOT_SEARCHED = ("gate_closed", "policy_failed", "pending", "expired", "preempted")
_EACH_ALONE = "Room for each member on its own:"
_CUT_SHORT = "The search was cut short; a larger --budget may find more."


def register(app: typer.Typer) -> None:
    for command in (plan, explain, capacity):
        app.command()(command)


@with_request_flags
def plan(
    flags: RequestFlags,
    file: File = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Show where a request would go, and which wishes that meets. It holds nothing.

    Example: ringyard plan examples/three-tier.yaml
    """
    request = flags.request(file)
    with connect(url, timeout) as client, showing_problems(form):
        planned = client.plan(request)
    if form is Format.JSON:
        output.print_json(planned.raw)
    else:
        show_placement("Would place", planned.instances, planned.route)
        show_victims("Would evict", planned.evicts)
        _show_wishes(planned.wishes)


@with_request_flags
def explain(
    flags: RequestFlags,
    subject: Annotated[
        str | None,
        typer.Argument(
            metavar="[ID-or-FILE]",
            help="A stored request's id, or a request file.",
            autocompletion=options.request_ids,
        ),
    ] = None,
    host: Annotated[
        str | None, typer.Option(help="Also give the verdict on this host.", autocompletion=options.host_names)
    ] = None,
    budget: Budget = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Say why a request does not fit and what would help, or where a stored one is.

    Example: ringyard explain --cpu 8 --memory 32Gi --count 50 --host h7
    """
    if host is not None:
        check_name(host, "--host")
    id, file = id_or_file(subject, flags)
    with connect(url, timeout) as client, showing_problems(form):
        if id is None:
            found = client.explain(flags.request(file), host=host, budget=_seconds(budget))
        elif flags.tenant is None:
            found = client.explain(id, host=host, budget=_seconds(budget))
        else:
            found = client.explain(id, host=host, budget=_seconds(budget), tenant=check_name(flags.tenant, "--tenant"))
    if form is Format.JSON:
        output.print_json(found.raw)
    else:
        _show_explanation(found)


@with_request_flags
def capacity(
    flags: RequestFlags,
    file: File = None,
    budget: Budget = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Count how many more such requests fit, and name what runs out first.

    Example: ringyard capacity --cpu 2 --memory 4Gi
    """
    request = flags.request(file)
    with connect(url, timeout) as client, showing_problems(form):
        found = client.capacity(request, budget=_seconds(budget))
    if form is Format.JSON:
        output.print_json(found.raw)
        return
    output.say(found.detail)
    _show_members(found.members, _EACH_ALONE)
    if found.cut_short:
        output.say(_CUT_SHORT)


def id_or_file(subject: str | None, flags: RequestFlags) -> tuple[str | None, Path | None]:
    """A word is a file if there is such a file, or if it looks like one. `--id` alone names an id beyond doubt."""
    only_names = flags == RequestFlags(id=flags.id, tenant=flags.tenant)
    if subject is None:
        if only_names and flags.id is None:
            raise Invalid("nothing to explain: give an id, a request file, or amounts such as --cpu 2 --memory 4Gi")
        return (check_name(flags.id, "--id") if only_names and flags.id is not None else None), None
    if subject == "-" or "/" in subject or subject.lower().endswith(_REQUEST_SUFFIXES) or Path(subject).is_file():
        return None, Path(subject)
    if not only_names or flags.id is not None:
        raise Invalid(f"there is no file {shown(subject)}, and of a request's flags a stored id takes only --tenant")
    return check_name(subject, "ID"), None


def _seconds(budget: str | None) -> float | None:
    return None if budget is None else parse_duration(budget, "--budget")


def _show_explanation(found: Explanation) -> None:
    output.say(found.detail)
    if found.instances:
        output.say()
        show_placement("It would have" if found.outcome == "fits" else "It has", found.instances, found.route)
        show_victims("It would evict", found.evicts)
    _show_wishes(found.wishes)
    _show_members(found.members, "Room for more, each member on its own:" if found.outcome == "placed" else _EACH_ALONE)
    _show_policies(found.policies)
    if found.host:
        _show_host(found.host)
    if found.conflict and (found.conflict.constraints or len(found.members) > 1):
        output.say()
        output.say(f"Conflict: {found.conflict.text}{'' if found.conflict.minimal else ' (a smaller one may exist)'}.")
    if found.suggestions:
        output.say()
        output.say("Any one of these would help; a dry run confirmed each:")
        for suggestion in found.suggestions:
            output.say(f"  {suggestion.text}")
    elif not found.instances and found.outcome not in _NOT_SEARCHED:
        output.say()
        output.say("No change was found that would make it fit.")
    if found.cut_short:
        output.say(_CUT_SHORT)


def _show_wishes(wishes: Sequence[Wish]) -> None:
    if wishes:
        output.say()
        rows = ([wish.text, "met" if wish.met else "broken", wish.detail] for wish in wishes)
        output.print_table(["WISH", "RESULT", "DETAIL"], rows)


def _show_policies(steps: Sequence[PolicyStep]) -> None:
    def hosts_left(step: PolicyStep) -> str:
        alone = len(step.hosts_left) == 1
        return ", ".join(f"{hosts:,}" if alone else f"{name} {hosts:,}" for name, hosts in step.hosts_left.items())

    if steps:
        output.say()
        rows = ([step.name, step.kind, step.result, hosts_left(step), step.detail] for step in steps)
        output.print_table(["POLICY", "KIND", "RESULT", "HOSTS LEFT", "DETAIL"], rows)


def _show_members(members: Sequence[MemberRoom], title: str) -> None:
    def by_cause(hosts: Mapping[str, int]) -> str:
        return ", ".join(f"{count:,} by {cause}" for cause, count in sorted(hosts.items(), key=lambda item: -item[1]))

    if members:
        output.say()
        output.say(title)
        output.print_table(
            ["MEMBER", "WANTS", "ROOM FOR", "ON HOSTS", "WHICH ARE LIMITED", "HOSTS RULED OUT"],
            (
                [
                    each.name,
                    *(f"{n:,}" for n in (each.count, each.fits, each.hosts)),
                    *map(by_cause, (each.limits, each.reasons)),
                ]
                for each in members
            ),
            optional=["WHICH ARE LIMITED"],
        )


def _show_host(host: HostVerdict) -> None:
    rows = []
    for member in host.members:
        verdicts = [(cause.cause, cause.detail) for cause in member.causes] or [
            ("fits", f"room for {member.fits:,} more")
        ]
        rows += [[host.name, member.name, member.placed or "", *verdict] for verdict in verdicts]
    output.say()
    output.print_table(["HOST", "MEMBER", "PLACED HERE", "VERDICT", "DETAIL"], rows, optional=["PLACED HERE"])
