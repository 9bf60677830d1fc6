"""The parser of a request's `run`, `unit`, `after` and `array`. Light to import."""

import math
import re
from collections.abc import Mapping
from pathlib import PurePosixPath

import msgspec
from msgspec import structs

from ringyard.api.decoding import join
from ringyard.api.jobs import FileBody, RunBody, UnitBody
from ringyard.inventory.services import VARIABLE, check_single_lines, parse_service
from scheduler.model import jobs, limits
from scheduler.model.amounts import parse_duration
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.jobs import Unit
from scheduler.model.names import check_key, check_name, check_text, shown
from scheduler.model.requests import Member, RequestSpec
from scheduler.model.selectors import Requirement

_RUN_ENCODER = msgspec.json.Encoder(order="sorted")
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/:@-]*")
_GLOB = re.compile(r"(?:[A-Za-z0-9._:@*?-]|\[[!^]?[A-Za-z0-9._:@-]+\]){1,253}")
_SECRET = re.compile(r"[A-Za-z0-9_][A-Za-z0-9._@-]{0,252}")
_ARRAY_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")
_PATH_BYTES = 255
_HAS_WORKER = Requirement(jobs.WORKER_LABEL, "in", ("true",))
_HAS_ENGINE = Requirement(jobs.ENGINE_LABEL, "in", ("docker", "podman"))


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
    if (in_unit or body.service) and (body.retries or body.gang):
        raise Invalid(f"{field}: `retries` and `gang` are not for a unit or a `service`, which has `Restart`")
    if body.service and body.stop_timeout is not None:
        raise Invalid(f"{field}.stop_timeout: a `service` has `TimeoutStopSec` for that")
    _check_secrets(body, f"{field}.secrets")
    _check_files(body.files, f"{field}.files", builds=bool(body.dockerfile))
    body = structs.replace(body, stop_timeout=_stop_seconds(body.stop_timeout, f"{field}.stop_timeout"))
    run = _RUN_ENCODER.encode(structs.replace(body, files={}))
    if len(run) > jobs.RUN_BYTES:
        raise TooLarge(f"{field}: {len(run)} bytes; the limit is {jobs.RUN_BYTES}")
    if b"\\u0000" in run.replace(b"\\\\", b""):
        raise Invalid(f"{field}: contains a NUL character, which no program can be given")
    run = _RUN_ENCODER.encode(body)
    needs = (_HAS_ENGINE,) if body.image or body.dockerfile else () if in_unit else (_HAS_WORKER,)
    where = tuple(sorted({*member.where, *needs}))
    return structs.replace(member, run=run, where=where, image=member.image or body.image or "")


def _stop_seconds(value: object, field: str) -> float | None:
    if value is None:
        return None
    if (seconds := parse_duration(value, field)) > jobs.LONGEST_STOP_SECONDS:
        raise Invalid(f"{field}: must be at most {jobs.LONGEST_STOP_SECONDS:g}s")
    return seconds


def _check_secrets(body: RunBody, field: str) -> None:
    for variable, name in body.secrets.items():
        if not VARIABLE.fullmatch(variable):
            raise Invalid(f"{field}: {shown(variable)} is not the name of a variable")
        if variable in body.env:
            raise Invalid(f"{field}.{variable}: `env` sets this variable too")
        if not _SECRET.fullmatch(name):
            raise Invalid(
                f"{field}.{variable}: {shown(name)} is not a file's name without a folder, such as deploy-key"
            )


def _check_files(files: Mapping[str, str | FileBody], field: str, *, builds: bool) -> None:
    if len(files) > jobs.FILES:
        raise TooLarge(f"{field}: {len(files)} files; the limit is {jobs.FILES}")
    size = 0
    for name, content in files.items():
        if len(check_text(name, field).encode()) > _PATH_BYTES or {"", ".", ".."} & set(name.split("/")):
            raise Invalid(f"{field}: {shown(name)} is not a path inside the job's folder, such as src/main.py")
        if folder := next((each for each in map(str, PurePosixPath(name).parents) if each in files), None):
            raise Invalid(f"{field}: {shown(folder)} is both a file and the folder of {shown(name)}")
        if builds and name.partition("/")[0] == "Dockerfile":
            raise Invalid(f"{field}: `dockerfile` is written as Dockerfile, so no file can have that name")
        file = FileBody(text=content) if isinstance(content, str) else content
        if (file.text is None) == (file.base64 is None):
            raise Invalid(f"{field}: give either `text` or `base64` for {shown(name)}")
        size += len(file.base64 or (file.text or "").encode())
    if size > jobs.FILE_BYTES:
        raise TooLarge(f"{field}: {size} bytes; the limit is {jobs.FILE_BYTES}. Let the job fetch what is larger")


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


def with_dependencies(spec: RequestSpec, after: list[str], *, has_wait: bool) -> RequestSpec:
    """Without a `wait` of its own, it waits for as long as it takes."""
    if len(after) > jobs.DEPENDENCIES:
        raise TooLarge(f"after: {len(after)} ids; the limit is {jobs.DEPENDENCIES}")
    ids = tuple(sorted({check_name(id, "after") for id in after}))
    if spec.id in ids:
        raise Invalid(f"after: {spec.id} cannot wait for itself")
    if spec.unit:
        raise Invalid("after: cannot be combined with `unit`")
    if has_wait and not spec.wait:
        raise Invalid("wait: must be above 0 for a request with `after`; leave it out for no limit")
    return structs.replace(spec, after=ids, wait=spec.wait or math.inf)


def in_array(spec: RequestSpec, array: str) -> RequestSpec:
    name, _, index = spec.id.rpartition("-")
    if check_name(array, "array") != name or not _ARRAY_INDEX.fullmatch(index):
        raise Invalid(f"id: in the array {array} it is that name and an index, such as {array}-0")
    return structs.replace(spec, array=array)


def check_jobs(spec: RequestSpec) -> None:
    if (count := sum(member.count for member in spec.members if member.run)) > jobs.JOBS_IN_REQUEST:
        raise TooLarge(f"count: {count} instances that execute; the limit is {jobs.JOBS_IN_REQUEST} in a request")
    if (size := sum(member.count * len(member.run) for member in spec.members)) > jobs.RUN_BYTES_IN_REQUEST:
        raise TooLarge(
            f"run.files: a copy for each instance makes {size} bytes; the limit is {jobs.RUN_BYTES_IN_REQUEST}"
        )
    if spec.unit and (spec.instances > 1 or spec.constraints):
        raise Invalid("unit: a unit is one instance, without `constraints`; submit each under an id of its own")
    if spec.unit and spec.unit.everywhere and (spec.members[0].shared or spec.phased):
        raise Invalid("unit.global: cannot be combined with `shared` or `phases`")
