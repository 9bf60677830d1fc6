"""The commands for real work: agent, run and logs."""

import asyncio
import logging
import os
import re
import shutil
import socket
import sys
import time
import uuid
from enum import StrEnum
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from ringyard import ApiError, AsyncClient, Client
from ringyard.agent.job_folder import CANNOT_RUN, NOT_FOUND
from ringyard.agent.settings import EVERY_TENANT, AgentSettings
from ringyard.cli import jobs, options, output
from ringyard.cli.options import DEFAULT_TIMEOUT, DEFAULT_URL, Format, Output, Timeout, Url, connect, settings_from
from ringyard.cli.placing import RequestFlags, Tenant, with_request_flags
from ringyard.cli.servers import parse_listen
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid
from scheduler.model.names import check_key, check_name, check_text, shown

_DEFAULT_TTL, _SHORTEST_TTL_SECONDS = "2m", 0.5
_FOLLOW_SECONDS = 0.5
_COLOUR_OR_CONTROL = re.compile(r"(\x1b\[[0-9;]*m|[\t\r\n])|[\x00-\x1f\x7f-\x9f]")


class EngineChoice(StrEnum):
    AUTO = "auto"
    DOCKER = "docker"
    PODMAN = "podman"
    NONE = "none"


def _option(name: str, help: str, *names: str, panel: str = "Reporting", **settings: Any) -> Any:
    return typer.Option(*names, help=help, envvar=f"RINGYARD_AGENT_{name}", rich_help_panel=panel, **settings)


def agent(
    name: Annotated[str | None, _option("NAME", "The host's name. The machine's if not given.")] = None,
    label: Annotated[list[str] | None, _option("LABEL", "A label. Repeatable.", metavar="KEY=VALUE")] = None,
    data: Annotated[Path | None, _option("DATA", "Where it keeps its state and its jobs.", metavar="DIR")] = None,
    disk: Annotated[Path, _option("DISK", "The file system that is the host's disk.", metavar="DIR")] = Path("/"),
    interval: Annotated[str, _option("INTERVAL", "The time between heartbeats, and between readings.")] = "10s",
    grace: Annotated[str | None, _option("GRACE", "The silence that makes the host lost. Six intervals.")] = None,
    readings: Annotated[
        list[str] | None,
        _option("READINGS", "A script, a folder of them or a URL that gives readings. Repeatable.", metavar="SOURCE"),
    ] = None,
    listen: Annotated[str | None, _option("LISTEN", "Take `PUT /readings` at this loopback HOST:PORT.")] = None,
    engine: Annotated[EngineChoice, _option("ENGINE", "What has the images, and runs containers.")] = EngineChoice.AUTO,
    work: Annotated[
        bool, _option("WORK", "Run the jobs that are placed on this host.", "--work", panel="Jobs")
    ] = False,
    tenant: Annotated[
        list[str] | None,
        _option(
            "TENANT",
            "Run only this tenant's jobs, or with * everyone's. Repeatable. If not given: everyone's where each gets a "
            "user of its own, which takes root, and otherwise those of `default`.",
            panel="Jobs",
            metavar="NAME",
        ),
    ] = None,
    job_user: Annotated[str, _option("JOB_USER", "Run all commands as this one user. Takes root.", panel="Jobs")] = "",
    unit_user: Annotated[
        list[str] | None,
        _option("UNIT_USER", "Let a tenant's units name this `User`. Repeatable.", panel="Jobs", metavar="TENANT=USER"),
    ] = None,
    cgroup: Annotated[
        Path | None, _option("CGROUP", "A cgroup (v2) in which to limit commands.", panel="Jobs", metavar="DIR")
    ] = None,
    secrets: Annotated[
        Path | None, _option("SECRETS", "Has a folder of secrets for each tenant.", panel="Jobs", metavar="DIR")
    ] = None,
    health_check: Annotated[
        Path | None,
        _option(
            "HEALTH_CHECK",
            "Run when a job has failed. If it fails too, the host is cordoned.",
            panel="Jobs",
            metavar="PROGRAM",
        ),
    ] = None,
    url: Url = DEFAULT_URL,
) -> None:
    """Register this machine as a host, and report on it until SIGTERM or Ctrl-C. With --work, run its jobs.

    Example: ringyard agent --label zone=a --readings /etc/ringyard/readings.d --work
    """
    from ringyard.agent.agent import default_folder, prepare, serve

    name = check_name(socket.gethostname() if name is None else name, "--name")
    seconds = parse_duration(interval, "--interval")
    settings = AgentSettings(
        name=name,
        data=(data or default_folder(name)).expanduser().absolute(),
        labels=dict(map(_label, label or ())),
        disk=disk,
        interval_seconds=seconds,
        grace_seconds=max(6 * seconds, 5) if grace is None else parse_duration(grace, "--grace"),
        sources=tuple(readings or ()),
        listen=parse_listen(listen) if listen else None,
        engines={"auto": ("docker", "podman"), "none": ()}.get(engine, (engine.value,)),
        work=work,
        job_user=job_user,
        unit_users=tuple(map(_unit_user, unit_user or ())),
        tenants=tuple(each if each == EVERY_TENANT else check_name(each, "--tenant") for each in tenant or ()),
        cgroup=cgroup and cgroup.absolute(),
        secrets=secrets and secrets.expanduser().absolute(),
        health_check=health_check and health_check.expanduser().absolute(),
    )
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    prepare(settings)
    asyncio.run(serve(_client(url, f"{max(seconds, 5):f}"), settings))


def _label(pair: str) -> tuple[str, str]:
    key, equals, value = pair.partition("=")
    if not equals:
        raise Invalid(f"--label: {shown(pair)} is not KEY=VALUE, such as zone=a")
    return check_key(key, "--label"), check_text(value, f"--label {key}")


def _unit_user(pair: str) -> tuple[str, str]:
    tenant, _, user = pair.partition("=")
    if not user:
        raise Invalid(f"--unit-user: {shown(pair)} is not TENANT=USER, such as shop=www-data")
    return check_name(tenant, "--unit-user"), user


def _client(url: str, timeout: str, most_seconds: float | None = None) -> AsyncClient:
    settings = settings_from(url, timeout)
    seconds = min(settings.timeout_seconds, most_seconds or settings.timeout_seconds)
    return AsyncClient(settings.urls, token=settings.token, timeout=seconds)


@with_request_flags
def run(
    flags: RequestFlags,
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Run here, without a shell.")],
    file: Annotated[Path | None, typer.Option("--file", "-f", help="The request, in YAML or JSON.")] = None,
    wait: Annotated[str | None, typer.Option(help="Queue this long for a place, such as 10m or forever.")] = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
) -> None:
    """Hold a place while a command runs, and exit with its status; or with 75, if there was no place.

    The command finds its hosts in RINGYARD_HOSTS. The lease is 2m, unless --ttl says otherwise.

    Example: ringyard run --cpu 4 --memory 8Gi --wait 10m -- make test
    """
    from ringyard.agent.leased import LeasedRun

    request: dict[str, Any] = {"id": f"run-{uuid.uuid4().hex}"} | flags.request(file, wait=wait)
    request["ttl"] = parse_duration(request.get("ttl", _DEFAULT_TTL), "--ttl")
    if request["ttl"] < _SHORTEST_TTL_SECONDS:
        raise Invalid(f"--ttl: must be at least {_SHORTEST_TTL_SECONDS:g}s")
    if not shutil.which(command[0]):
        exists = os.sep in command[0] and Path(command[0]).exists()
        output.complain(f"{shown(command[0])}: {'cannot be run' if exists else 'command not found'}")
        raise typer.Exit(CANNOT_RUN if exists else NOT_FOUND)
    raise typer.Exit(asyncio.run(LeasedRun(partial(_client, url, timeout), request, output.complain).run(command)))


def logs(
    id: Annotated[
        str, typer.Argument(metavar="ID", help="A request with a `run`.", autocompletion=options.request_ids)
    ],
    member: Annotated[str | None, typer.Option(help="Which member, if several run.")] = None,
    index: Annotated[int, typer.Option(min=0, help="Which of its instances.")] = 0,
    attempt: Annotated[int | None, typer.Option(min=0, help="Which attempt, from 0. The last if not given.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the job has ended.")] = False,
    tenant: Tenant = None,
    url: Url = DEFAULT_URL,
    timeout: Timeout = DEFAULT_TIMEOUT,
    form: Output = Format.TABLE,
) -> None:
    """Print what a job has written to its standard output and error, also after its release.

    Example: ringyard logs nightly --follow
    """
    check_name(id, "ID")
    offset, parts, start = 0, [], None
    with connect(url, timeout) as client:
        while True:
            page = client.read_log(id, member=member, index=index, attempt=attempt, offset=offset, tenant=tenant)
            latest = _start_of(client, id, tenant, member, index) if follow and attempt is None else None
            if latest not in (start, None):
                is_new, start = start is not None, latest
                if is_new:
                    output.complain("the job has started again; its new log follows")
                    offset = 0
                    continue
            if page.offset > offset:
                output.complain(f"{page.offset - offset} bytes of the log are no longer kept")
            parts.append(page.text) if form is Format.JSON else _write_log(page.text)
            if page.next == offset:
                if page.ended or not follow:
                    break
                time.sleep(_FOLLOW_SECONDS)
            offset = page.next
    if form is Format.JSON:
        output.print_json({"text": "".join(parts), "next": offset, "ended": page.ended})


def _start_of(client: Client, id: str, tenant: str | None, member: str | None, index: int) -> object:
    """Where and when an instance began, which tells one of its logs from the next. None if it was released."""
    try:
        statuses = client.get_request(id, tenant=tenant).jobs
    except ApiError as error:
        if error.code != "not_found":
            raise
        return None
    return next(
        ((job.host, job.started_at) for job in statuses if job.index == index and member in (None, job.member)), None
    )


def _write_log(text: str) -> None:
    """A terminal gets the job's colours, and no other control sequence."""
    if sys.stdout.isatty():
        text = _COLOUR_OR_CONTROL.sub(lambda match: match[1] or output.printable(match[0]), text)
    sys.stdout.write(text)
    sys.stdout.flush()


def register(app: typer.Typer) -> None:
    app.command()(agent)
    app.command(context_settings={"allow_interspersed_args": False})(run)
    app.command()(logs)
    app.command()(jobs.wait)
