"""Jobs on the command line: the flags of `submit` that describe one, arrays, and the command wait."""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ringyard import ApiError, Client, Request, RingyardError
from ringyard.cli import options, output
from ringyard.cli.failures import ExitStatus
from ringyard.cli.job_files import read_files
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid, NotFound
from scheduler.model.jobs import ARRAY_SIZE, RETRIES, SUCCEEDED
from scheduler.model.names import check_name, shown

_SEPARATOR = "--"
_FAILURES_SHOWN = 10
_ROUND_SECONDS = 300.0


def _flag(help: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, rich_help_panel="The job", **settings)


class KeepsSeparator(TyperCommand):
    """A command that finds `--` among its arguments, where the parser would drop it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        at = args.index(_SEPARATOR) if _SEPARATOR in args else None
        return super().parse_args(ctx, args if at is None else [*args[:at], _SEPARATOR, *args[at:]])


Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[FILE] [-- COMMAND...]", help="A request in YAML or JSON (- is standard input), and what workers run."
    ),
]


def file_and_command(words: Sequence[str], *, has_amounts: bool) -> tuple[Path | None, list[str]]:
    """A lone word after `--` is the file if nothing else describes a request."""
    at = words.index(_SEPARATOR) if _SEPARATOR in words else len(words)
    files, command = words[:at], list(words[at + 1 :])
    if len(files) > 1:
        raise Invalid(f"{shown(files[1])}: give one request file; a command to run goes after --")
    if not files and len(command) == 1 and not has_amounts:
        return Path(command[0]), []
    return Path(files[0]) if files else None, command


@dataclass(frozen=True)
class JobFlags:
    after: Annotated[
        list[str] | None, _flag("Start once this request or array has succeeded. Repeatable.", metavar="ID")
    ] = None
    array: Annotated[
        int | None, _flag("Send this many independent copies, as ID-0 and so on.", min=1, max=ARRAY_SIZE)
    ] = None
    retries: Annotated[int | None, _flag("How often a job that fails starts again.", min=0, max=RETRIES)] = None
    gang: Annotated[bool, _flag("The instances start together, and fail together.", "--gang")] = False
    stop_timeout: Annotated[str | None, _flag("From SIGTERM to SIGKILL. 10s if not given.")] = None
    env: Annotated[list[str] | None, _flag("A variable. Repeatable.", metavar="NAME=VALUE")] = None
    secret: Annotated[
        list[str] | None, _flag("A variable from a worker's secret. Repeatable.", metavar="VARIABLE=NAME")
    ] = None
    with_file: Annotated[
        list[Path] | None, _flag("Bring a file or folder into the job's folder. Repeatable.", metavar="PATH")
    ] = None

    def applied_to(self, request: dict[str, Any], command: Sequence[str], image: str | None) -> dict[str, Any]:
        """With a command, an `image` is the container that it runs in."""
        if self.stop_timeout is not None:
            parse_duration(self.stop_timeout, "--stop-timeout")
        fields = {
            "command": list(command) or None,
            "image": image if command else None,
            "retries": self.retries,
            "gang": self.gang or None,
            "stop_timeout": self.stop_timeout,
            "env": _pairs(self.env, "--env", "MODE=fast") or None,
            "secrets": _pairs(self.secret, "--secret", "TOKEN=deploy-key") or None,
            "files": read_files(self.with_file, "--with-file") if self.with_file else None,
        }
        if not (given := {name: value for name, value in fields.items() if value is not None}):
            return request
        if request.get("members") is not None:
            raise Invalid("the request has members, so a command and its flags do not apply to it; edit the file")
        run = dict(request["run"]) if isinstance(request.get("run"), dict) else {}
        if not (run or command):
            raise Invalid("nothing to run: give a command after --, or a request file with `run`")
        if command:
            run = {name: value for name, value in run.items() if name not in ("shell", "args")}
        for name, value in given.items():
            run[name] = run[name] | value if isinstance(value, dict) and isinstance(run.get(name), dict) else value
        return request | {"run": run}


def _pairs(pairs: list[str] | None, flag: str, example: str) -> dict[str, str]:
    found: dict[str, str] = {}
    for pair in pairs or ():
        name, equals, value = pair.partition("=")
        if not equals:
            raise Invalid(f"{flag}: {shown(pair)} has no =; write it like {example}")
        if found.setdefault(name, value) != value:
            raise Invalid(f"{flag}: {shown(name)} is given twice")
    return found


def requests_named(client: Client, id: str, tenant: str | None) -> list[Request]:
    """The request with this id, or else those of the array with this name, by index. Empty if there is neither."""
    try:
        return [client.get_request(id, tenant=tenant)]
    except ApiError as error:
        if error.code != "not_found":
            raise
    return sorted(client.list_array(id, tenant=tenant), key=lambda each: output.natural_order(each.id))


def require_named(client: Client, id: str, tenant: str | None) -> list[Request]:
    if not (found := requests_named(client, id, tenant)):
        raise NotFound(f"tenant {tenant or 'default'} has no request {id}")
    return found


def dependency_ids(client: Client, names: Sequence[str], tenant: str | None) -> list[str]:
    """An array stands for all its requests. An id that is nobody's is left for the cluster to refuse."""
    ids = []
    for name in names:
        found = requests_named(client, check_name(name, "--after"), tenant)
        ids += [*(each.id for each in found), *_gaps(name, found)] or [name]
    return ids


def _gaps(name: str, found: Sequence[Request]) -> list[str]:
    """The ids that an array lacks below its highest. Nobody knows whether those had succeeded."""
    indexes = {int(each.id.rpartition("-")[2]) for each in found if each.id != name}
    return [f"{name}-{index}" for index in range(min(max(indexes, default=0), ARRAY_SIZE)) if index not in indexes]


def send_array(client: Client, request: dict[str, Any], size: int, form: Format) -> None:
    results = client.submit_array(request, size)
    sent = [each for each in results if isinstance(each, Request)]
    if form is Format.JSON:
        output.print_json({"array": sent[0].array if sent else None, "items": [each.raw for each in sent]})
    elif sent:
        output.say(f"Submitted the array {sent[0].array}: {_by_state(sent)}.")
    if errors := [each for each in results if isinstance(each, RingyardError)]:
        if sent:
            errors[0].add_note(
                f"{len(errors)} of {size} are missing; the same command with --id {sent[0].array} adds them"
            )
        raise errors[0]


def wait(
    ids: Annotated[
        list[str], typer.Argument(metavar="ID...", help="Requests or arrays.", autocompletion=options.request_ids)
    ],
    tenant: Annotated[str | None, typer.Option(help="The tenant that the ids belong to.")] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Wait until requests have ended. The status is 0 if all have succeeded, and otherwise 1.

    Example: ringyard wait build test
    """
    names = [check_name(id, "ID") for id in ids]
    with connect(url, timeout) as client:
        found = {name: require_named(client, name, tenant) for name in names}
        ended, released = _wait_for_all(client, [each for some in found.values() for each in some])
    failures = [f"{each.id} is {each.state}: {each.cause}" for each in ended if each.state != SUCCEEDED]
    failures += [f"{id} was released" for id in released]
    failures += [f"{id} is not there" for name, some in found.items() for id in _gaps(name, some)]
    if form is Format.JSON:
        output.print_json({"succeeded": not failures, "items": [each.raw for each in ended]})
    elif ended:
        output.say(f"Ended: {_by_state(ended)}.")
    for failure in failures[:_FAILURES_SHOWN]:
        output.complain(failure)
    if len(failures) > _FAILURES_SHOWN:
        output.complain(f"{len(failures) - _FAILURES_SHOWN} more did not succeed")
    raise typer.Exit(ExitStatus.FAILED if failures else 0)


def _wait_for_all(client: Client, requests: Sequence[Request]) -> tuple[list[Request], list[str]]:
    """Those that ended, and the ids of those that were released.

    An ended request is kept for only an hour, so none goes unread for long while another is waited for.
    """
    ended, released = list[Request](), list[str]()
    while requests:
        deadline, left = time.monotonic() + _ROUND_SECONDS, list[Request]()
        for request in requests:
            try:
                last = client.wait_for_end(request, max(deadline - time.monotonic(), 0))
            except ApiError as error:
                if error.code != "not_found":
                    raise
                released.append(request.id)
            else:
                (ended if last.ended_at else left).append(last)
        requests = left
    return ended, released


def _by_state(requests: Sequence[Request]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(each.state for each in requests).most_common())
