"""What a member executes and a unit's rules, as users write them; and how jobs are shown. Light to import."""

import re
from datetime import UTC, datetime
from typing import Annotated, Any

import msgspec
from msgspec import structs

from ringyard.inventory.services import VARIABLE, check_single_lines, parse_service
from ringyard.server.decoding import Body, join
from ringyard.server.fields import Key, Name, Refused, bounded
from scheduler import jobs, limits
from scheduler.errors import Invalid, TooLarge
from scheduler.jobs import JobStatus, Unit
from scheduler.names import check_key, check_name, shown
from scheduler.requests import PLACED, Member, RequestRecord, RequestSpec
from scheduler.selectors import Requirement

_ENCODER = msgspec.json.Encoder(order="sorted")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@-]*")
_GLOB = re.compile(r"(?:[A-Za-z0-9._:@*?-]|\[[!^]?[A-Za-z0-9._:@-]+\]){1,253}")
_HAS_WORKER = Requirement(jobs.WORKER_LABEL, "in", ("true",))
_HAS_ENGINE = Requirement(jobs.ENGINE_LABEL, "in", ("docker", "podman"))
_FEW = bounded(maxItems=jobs.RULES_IN_UNIT)


class RunBody(Body, omit_defaults=True):
    """What a worker runs for each instance."""

    command: list[str] | Refused | None = None
    """A program and its arguments, which pass through no shell. In a container it replaces the entry point."""
    args: list[str] | None = None
    """Arguments for a container's own entry point."""
    shell: str | None = None
    image: Key | None = None
    dockerfile: str | None = None
    """Its text."""
    service: dict[str, list[str]] | None = None
    """The [Service] section of a unit file."""
    env: dict[str, Annotated[Any, bounded(type="string")]] = {}
    workdir: Annotated[str, bounded(pattern="^/")] | None = None


class UnitBody(Body):
    """Makes the request a unit: one instance that is kept placed. Its rules name the tenant's other requests."""

    machine_of: Annotated[list[Name], _FEW] = []
    conflicts: Annotated[list[str], _FEW] = []
    """Patterns of ids."""
    everywhere: bool = msgspec.field(default=False, name="global")


def with_run(member: Member, body: RunBody, field: str, *, in_unit: bool) -> Member:
    """It goes only to a host that can run it. A unit also gets a host where there are no workers."""
    _check_kinds(body, field)
    for name, value in body.env.items():
        if not VARIABLE.fullmatch(name):
            raise Invalid(f"{field}.env: {shown(name)} is not the name of a variable")
        if not isinstance(value, str):
            raise Invalid(f"{field}.env.{name}: a variable's value is text; write it in quotes")
    if body.image or body.dockerfile:
        check_single_lines(body.env, f"{field}.env")
    if body.workdir is not None and not body.workdir.startswith("/"):
        raise Invalid(f"{field}.workdir: {shown(body.workdir)} is not an absolute path")
    if body.image is not None and not _IMAGE.fullmatch(check_key(body.image, f"{field}.image", limits.IMAGE_CHARS)):
        raise Invalid(f"{field}.image: {shown(body.image)} is not an image's name, such as python:3.12")
    if body.service is not None:
        parse_service(body.service, f"{field}.service.")
    run = _ENCODER.encode(body)
    if len(run) > jobs.RUN_BYTES:
        raise TooLarge(f"{field}: {len(run)} bytes; the limit is {jobs.RUN_BYTES}")
    if b"\\u0000" in run.replace(b"\\\\", b""):
        raise Invalid(f"{field}: contains a NUL character, which no program can be given")
    needs = (_HAS_ENGINE,) if body.image or body.dockerfile else () if in_unit else (_HAS_WORKER,)
    where = tuple(sorted({*member.where, *needs}))
    return structs.replace(member, run=run, where=where, image=member.image or body.image or "")


def _check_kinds(body: RunBody, field: str) -> None:
    if isinstance(body.command, str):
        raise Invalid(f"{field}.command: is a list of a program and its arguments; for a shell's line, use `shell`")
    given = [name for name in ("command", "shell", "image", "dockerfile", "service") if getattr(body, name) is not None]
    if not given:
        raise Invalid(f"{field}: give a `command`, a `shell` line, an `image` or a `dockerfile`")
    for name in given:
        if not getattr(body, name) or (name == "command" and body.command and not body.command[0]):
            raise Invalid(f"{join(field, name)}: is empty")
    if body.args is not None and given not in (["image"], ["dockerfile"]):
        raise Invalid(f"{field}.args: go to the entry point of an `image` or a `dockerfile`, in place of a `command`")
    for pair in (("command", "shell"), ("image", "dockerfile"), *((each, "service") for each in given[:-1])):
        if set(pair) <= set(given):
            raise Invalid(f"{field}: `{pair[0]}` cannot be combined with `{pair[1]}`")


def parse_unit(body: UnitBody) -> Unit:
    for name in ("machine_of", "conflicts"):
        if len(getattr(body, name)) > jobs.RULES_IN_UNIT:
            raise TooLarge(f"unit.{name}: the limit is {jobs.RULES_IN_UNIT} entries")
    for glob in body.conflicts:
        if len(glob) > limits.LABEL_CHARS or not _GLOB.fullmatch(glob):
            raise Invalid(f"unit.conflicts: {shown(glob)} is not a pattern of ids, such as web@*.service")
    if body.everywhere and body.machine_of:
        raise Invalid("unit.machine_of: cannot be combined with `global`")
    targets = sorted({check_name(id, "unit.machine_of") for id in body.machine_of})
    return Unit(tuple(targets), tuple(sorted(set(body.conflicts))), body.everywhere)


def check_jobs(spec: RequestSpec) -> None:
    if (count := sum(member.count for member in spec.members if member.run)) > jobs.JOBS_IN_REQUEST:
        raise TooLarge(f"count: {count} instances that execute; the limit is {jobs.JOBS_IN_REQUEST} in a request")
    if spec.unit and (spec.instances > 1 or spec.constraints):
        raise Invalid("unit: a unit is one instance, without `constraints`; submit each under an id of its own")
    if spec.unit and spec.unit.everywhere and (spec.members[0].shared or spec.phased):
        raise Invalid("unit.global: cannot be combined with `shared` or `phases`")


def unit_view(unit: Unit) -> dict[str, Any]:
    return {"machine_of": unit.machine_of, "conflicts": unit.conflicts, "global": unit.everywhere}


def jobs_view(record: RequestRecord) -> list[dict[str, Any]]:
    return [_status_view(record, status) for status in record.jobs]


def _status_view(record: RequestRecord, status: JobStatus) -> dict[str, Any]:
    cut_short = status.state == jobs.RUNNING and record.state != PLACED
    view: dict[str, Any] = {
        "member": record.spec.members[status.member].name,
        "index": status.index,
        "host": status.host,
        "state": "stopped" if cut_short else status.state,
        "started_at": datetime.fromtimestamp(status.started_at, UTC),
    }
    if status.ended_at:
        view |= {"ended_at": datetime.fromtimestamp(status.ended_at, UTC), "exit_status": status.exit_status}
    return view | {"detail": status.detail} if status.detail else view
