"""The commands that move work: move, drain and defrag."""

import time
from typing import Annotated, Any

import typer

from ringyard import MovePlan
from ringyard.cli import movers, options, output
from ringyard.cli.explaining import id_or_file
from ringyard.cli.failures import ExitStatus
from ringyard.cli.host_edits import Reason
from ringyard.cli.listing import Selector, selector_text
from ringyard.cli.movers import Confirm, Exec, Mover, only_one, printing_problems, say_how_to_finish
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from ringyard.cli.output import natural_order
from ringyard.cli.placing import RequestFlags, Tenant
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name, shown

_DRAIN_ROUNDS, _ROUNDS_IN_VAIN = 100, 3
_UNIT = "unit"
_UNIT_SECONDS, _UNIT_POLL_SECONDS = 5.0, 0.25

HostName = Annotated[
    str | None, typer.Argument(metavar="HOST", help="The host's name.", autocompletion=options.host_names)
]
Budget = Annotated[str | None, typer.Option(help="How long the cluster may plan, such as 10s.")]


def drain(
    host: HostName = None,
    selector: Selector = None,
    reason: Reason = None,
    command: Exec = None,
    confirm: Confirm = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")] = False,
    budget: Budget = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Close hosts to new work, show a plan that moves their instances away, and carry it out.

    Without --exec or --confirm the targets are only claimed, for whoever moves the work to confirm.
    The status is 1 if an instance has nowhere to go. It is safe to run again.

    Example: ringyard drain h1 --exec ./migrate.sh, or ringyard drain -l rack=r1 --confirm
    """
    if (host is None) == (selector is None):
        raise Invalid("give either a host's name, or --selector")
    if host is not None:
        check_name(host, "HOST")
    where = selector_text(selector)
    only_one(command, confirm)
    seconds = None if budget is None else parse_duration(budget, "--budget")
    with connect(url, timeout) as client, printing_problems(form):
        mover = Mover(client, command, confirm, form is Format.JSON)
        plan = first = client.drain(host, where=where, reason=reason, dry_run=dry_run, budget=seconds)
        outcomes: list[str] = []
        in_vain = 0
        for _ in range(_DRAIN_ROUNDS):
            if form is Format.TABLE and plan.steps:
                _show(plan)
            if dry_run or not plan.steps:
                break
            outcomes = _carry_out(mover, plan, persevere=True)
            in_vain = in_vain + 1 if set(outcomes) == {movers.REFUSED} else 0
            if not mover.finishes or movers.ABORTED in outcomes or in_vain == _ROUNDS_IN_VAIN:
                break
            plan = client.drain(host, where=where, budget=seconds)  # The cluster may have changed meanwhile.
        deadline = time.monotonic() + _UNIT_SECONDS
        while not dry_run and any(each.code == _UNIT for each in plan.stuck) and time.monotonic() < deadline:
            time.sleep(_UNIT_POLL_SECONDS)
            plan = client.drain(host, where=where, dry_run=True, budget=seconds)
        hosts = [client.get_host(host)] if host else list(client.list_hosts(selector=where))
    left = sum(each.instances for each in hosts)
    done = all(dry_run and each.code == _UNIT for each in plan.stuck) and (
        dry_run or not left or (not mover.finishes and movers.REFUSED not in outcomes)
    )
    if form is Format.JSON:
        stuck = plan.raw["stuck"]
        output.print_json(first.raw | {"stuck": stuck, "results": mover.results, "instances_left": left})
    else:
        _show_stuck(plan)
        if movers.CLAIMED in outcomes:
            say_how_to_finish(mover)
        for each in sorted(hosts, key=lambda each: natural_order(each.name)):
            holds = f"holds {output.counted(each.instances, 'instance')}" if each.instances else "is empty"
            outlook = "Nothing was changed." if dry_run else "It takes no work until uncordoned."
            output.say(f"Host {each.name} {holds}. {outlook}")
    if not done:
        raise typer.Exit(ExitStatus.FAILED)


def defrag(
    hosts: Annotated[int | None, typer.Option(min=1, help="Free this many hosts. Default: all that can be.")] = None,
    where: Annotated[str | None, typer.Option(help="Free only hosts that pass this selector.")] = None,
    admit: Annotated[
        str | None, typer.Option(metavar="ID-or-FILE", help="Instead, make room for a pending request, or a file's.")
    ] = None,
    restore: Annotated[
        bool, typer.Option("--restore", help="Instead, restore the rules and wishes that placed requests do not keep.")
    ] = False,
    max_moves: Annotated[int | None, typer.Option(min=1, help="The most instances to move. Default: 100.")] = None,
    worsen_wishes: Annotated[
        bool, typer.Option("--worsen-wishes", help="Allow moves that worsen a soft constraint, prefer or image.")
    ] = False,
    restart_jobs: Annotated[
        bool, typer.Option("--restart-jobs", help="Allow moves that start a running job again.")
    ] = False,
    apply: Annotated[bool, typer.Option("--apply", help="Claim the targets, for someone else to confirm.")] = False,
    command: Exec = None,
    confirm: Confirm = False,
    budget: Budget = None,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Propose the fewest moves that free whole hosts, admit a blocked request, or restore rules and wishes.

    It changes nothing without --apply, --exec or --confirm.

    Example: ringyard defrag --hosts 2 --where gpu-model=a100
    """
    only_one(command, confirm)
    seconds = None if budget is None else parse_duration(budget, "--budget")
    blocked = None if admit is None else _id_or_document(admit)
    with connect(url, timeout) as client, printing_problems(form):
        plan = client.defrag(
            hosts=hosts,
            where=where,
            admit=blocked,
            restore=restore,
            tenant=tenant,
            max_moves=max_moves,
            worsen_wishes=worsen_wishes,
            restart_jobs=restart_jobs,
            budget=seconds,
        )
        mover = Mover(client, command, confirm, form is Format.JSON)
        if form is Format.TABLE and restore:
            _show_restoring(plan)
        elif form is Format.TABLE:
            _show_proposal(plan, admit)
        outcomes = _carry_out(mover, plan, persevere=False) if apply or mover.finishes else []
    if form is Format.JSON:
        output.print_json(plan.raw | {"results": mover.results})
    elif movers.CLAIMED in outcomes:
        say_how_to_finish(mover)
    elif plan.steps and not outcomes:
        output.say("Nothing was changed. To carry it out, add --exec COMMAND, --confirm or --apply.")
    if {movers.ABORTED, movers.REFUSED}.intersection(outcomes) or len(plan.freed) < (hosts or 0):
        raise typer.Exit(ExitStatus.FAILED)


def _carry_out(mover: Mover, plan: MovePlan, *, persevere: bool) -> list[str]:
    """A mover that failed once is not run again. A refused step ends the plan, unless told to `persevere`."""
    outcomes = []
    for step in plan.steps:
        outcomes.append(mover.take(step))
        if outcomes[-1] == movers.ABORTED or (outcomes[-1] == movers.REFUSED and not persevere):
            break
    return outcomes


def _show(plan: MovePlan) -> None:
    output.print_table(
        ["STEP", "ID", "TENANT", "INSTANCE", "FROM", "TO", "NOTE"],
        (
            [number, step.id, step.tenant, f"{each.member}/{each.index}", each.source, each.target, note]
            for number, step in enumerate(plan.steps, start=1)
            for note in ["under way" if step.claimed else "; ".join(f"worsens {wish}" for wish in step.worsens)]
            for each in step.moves
        ),
        optional=["NOTE"],
    )


def _show_stuck(plan: MovePlan) -> None:
    for each in plan.stuck:
        instances = output.counted(each.instances, "instance")
        output.say(f"{movers.request_name(each.tenant, each.id)}: {instances} not moved: {each.detail}")


def _show_proposal(plan: MovePlan, admit: str | None) -> None:
    moves = output.counted(sum(len(step.moves) for step in plan.steps), "move")
    if plan.stuck:
        output.say(f"No way was found to free a host. On {plan.stuck[0].host}, which has the fewest instances:")
        _show_stuck(plan)
    elif not plan.steps and admit:
        output.say(f"{admit} fits as things stand.")
    elif not plan.steps:
        cause = "" if plan.cut_short else ": none that is ready and in use is within --where and --max-moves"
        output.say(f"No way was found to free a host{cause}.")
    else:
        freed = f"free {output.counted(len(plan.freed), 'host')}: {output.some_of(plan.freed, 20)}"
        output.say(f"{moves} would {f'admit {admit}' if admit else freed}.")
        _show(plan)
    _show_remedies(plan)


def _show_restoring(plan: MovePlan) -> None:
    if plan.steps:
        moves = output.counted(sum(len(step.moves) for step in plan.steps), "move")
        output.say(f"{moves} would place {output.counted(len(plan.steps), 'request')} better.")
        _show(plan)
    elif not (plan.stuck or plan.cut_short):
        output.say("Every placed request keeps its rules and wishes.")
    _show_stuck(plan)
    _show_remedies(plan)


def _show_remedies(plan: MovePlan) -> None:
    if any("wish" in each.reasons for each in plan.stuck):
        output.say("--worsen-wishes allows such moves.")
    if any(each.code == "job" for each in plan.stuck):
        output.say("--restart-jobs allows such moves.")
    if plan.cut_short:
        output.say("The search ran out of time; a larger --budget may find more.")


def _id_or_document(subject: str) -> str | dict[str, Any]:
    id, file = id_or_file(subject, RequestFlags())
    return id or RequestFlags().request(file)


def move(
    id: Annotated[str, typer.Argument(metavar="ID", help="The request.", autocompletion=options.request_ids)],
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
            raise typer.Exit(ExitStatus.FAILED)
        mover = Mover(client, command, confirm, form is Format.JSON)
        if abort:
            client.abort_move(request)
            outcome = None
            if form is Format.TABLE:
                output.say(f"{movers.request_name(request.tenant, id)}: {movers.ABORTED}: {movers.describe(request)}")
        else:
            outcome = mover.finish(request)
        if form is Format.JSON and outcome != movers.GONE:
            output.print_json(client.get_request(id, tenant=tenant).raw)
        elif outcome == movers.CLAIMED:
            say_how_to_finish(mover)
    if outcome not in (None, movers.CLAIMED, movers.CONFIRMED):
        raise typer.Exit(ExitStatus.FAILED)


def _instance(text: str) -> tuple[str, int]:
    member, _, index = text.rpartition("/")
    if not (index.isascii() and index.isdigit() and len(index) < 10):
        raise Invalid(f"--instance: {shown(text)} is not MEMBER/INDEX, such as main/0")
    return member or "main", int(index)


def register(app: typer.Typer) -> None:
    for each in (move, drain, defrag):
        app.command()(each)
