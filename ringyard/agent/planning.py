"""The job planner: from a job to its supervisor's steps, with the command lines for Docker and Podman."""

import hashlib
import json
import math
import os
import re
import shutil
import socket
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec import Struct

from ringyard import Job
from ringyard.agent.accounts import account_for
from ringyard.agent.hardware import Gpu, Hardware
from ringyard.agent.job_folder import MARK, Account, JobFolder, JobPlan, JobStep, Limits
from ringyard.agent.programs import tokenless_environment
from ringyard.agent.settings import AgentSettings
from ringyard.inventory.services import check_single_lines, parse_service
from scheduler.model.errors import Invalid

BUILT = "localhost/ringyard-build"

_LEAST_CPUS, _LEAST_MEMORY = 0.01, 6 * 2**20  # Docker refuses less.
_STATS = re.compile(r"([0-9.]+)%;\s*([0-9.]+)\s*([kKMGT]?)(i?)B")
_LOCAL_TRANSPORTS = (
    *("containers-storage", "dir", "docker-archive", "docker-daemon"),
    *("oci", "oci-archive", "ostree", "sif", "tarball"),
)
_DEFAULT_REGISTRY = ("docker.io/library/", "docker.io/")


class Engine(Struct, frozen=True):
    """Builds the command lines for Docker or Podman. A user's text is always one argument, and never an option."""

    name: str

    def list_images(self) -> list[str]:
        return [self.name, "images", "--format", "{{.Repository}}:{{.Tag}}"]

    def reads_from_host(self, image: str) -> bool:
        """To Podman, `dir:etc` is a folder, and not a tag of the image `dir`."""
        transport, colon, _ = image.partition(":")
        return self.name == "podman" and bool(colon) and transport in _LOCAL_TRANSPORTS

    def build(self, tag: str, folder: Path) -> list[str]:
        return [self.name, "build", f"--tag={tag}", f"--file={folder / 'Dockerfile'}", str(folder)]

    def run(
        self,
        container: str,
        image: str,
        program: str,
        arguments: Sequence[str],
        variables: Path,
        folder: str,
        limits: Limits,
        gpus: Sequence[Gpu],
    ) -> list[str]:
        """It stays attached, so the container's output, signals and exit status are this command's.

        A `program` replaces the image's entry point and its arguments. `variables` is a `write_variables` file.
        """
        options = [f"--name={container}", "--rm", "--security-opt=no-new-privileges", *_bounds(limits)]
        if limits.cpus:
            options.append(f"--cpuset-cpus={_joined(limits.cpus)}")
        if limits.nodes:
            options.append(f"--cpuset-mems={_joined(limits.nodes)}")
        if self.name == "podman":
            options += [f"--device=nvidia.com/gpu={gpu.index}" for gpu in gpus]
        elif gpus:  # Docker reads the value as a line of CSV, so the quotes are part of it.
            options.append(f'--gpus="device={_joined([gpu.uuid for gpu in gpus])}"')
        if folder:
            options.append(f"--workdir={folder}")
        if program:  # Podman takes a value that reads as JSON for a list.
            options.append(f"--entrypoint={json.dumps([program]) if self.name == 'podman' else program}")
        return [self.name, "run", *options, f"--env-file={variables}", image, *arguments]

    def update(self, container: str, limits: Limits) -> list[str]:
        return [self.name, "update", *_bounds(limits), container]

    def stats(self, container: str) -> list[str]:
        return [self.name, "stats", "--no-stream", "--format", "{{.CPUPerc}};{{.MemUsage}}", container]

    def remove(self, container: str) -> list[str]:
        return [self.name, "rm", "--force", container]


def write_variables(path: Path, environment: Mapping[str, str]) -> None:
    """A container's variables, in a private file.

    Any local user can read a command line, and in its own environment a DOCKER_HOST would act on the engine.
    """
    check_single_lines(environment, "env")
    path.touch(0o600)
    path.write_text("".join(f"{name}={value}\n" for name, value in environment.items()), encoding="utf-8")


def parse_images(text: str) -> list[str]:
    """Each under the names that people write for it: `python:latest` is also `python`."""
    names = []
    for name in text.split():
        if "<none>" not in name and not name.startswith(f"{BUILT}:"):
            prefix = next((each for each in _DEFAULT_REGISTRY if name.startswith(each)), "")
            names += [name.removeprefix(prefix), name.removeprefix(prefix).removesuffix(":latest"), name]
    return list(dict.fromkeys(names))


def parse_stats(text: str) -> tuple[float, int] | None:
    """Cores and bytes. Docker counts in units of 1024, and Podman in units of 1000."""
    match = _STATS.search(text)
    if match is None:
        return None
    factor = (1024 if match[4] else 1000) ** " KMGT".index(match[3].upper() or " ")
    return float(match[1]) / 100, int(float(match[2]) * factor)


def _bounds(limits: Limits) -> list[str]:
    cpu = min(max(limits.cpu, _LEAST_CPUS), os.cpu_count() or 1)  # Overcommit can grant more, which Docker refuses.
    options = [f"--cpus={cpu:g}"] if limits.cpu else []
    if limits.memory:
        memory = max(limits.memory, _LEAST_MEMORY)
        options += [f"--memory={memory}b", f"--memory-swap={memory}b"]  # The second is memory plus swap.
    return options


def _joined(items: Sequence[object]) -> str:
    return ",".join(map(str, items))


_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")
_NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class JobPlanner:
    """Turns a job into the steps that its supervisor runs, and its resources into limits."""

    settings: AgentSettings
    hardware: Hardware
    engine: Engine | None

    def limits(self, job: Job, others: Iterable[Limits]) -> Limits:
        """Where nothing can throttle it, a command is kept to as many cores as it may use: the least taken ones."""
        hardware, (cpu, memory) = self.hardware, quota_admission(job)
        cells = [hardware.cells[cell] for cell in job.cells if cell < len(hardware.cells)]
        groups = [cell.cpus for cell in cells]
        if cpu and not (self.settings.cgroup or _is_container(job)):
            taken = Counter[int]()
            for other in others:
                taken.update(dict.fromkeys(other.cpus, round(1000 * other.cpu / max(len(other.cpus), 1))))
            each = math.ceil(cpu / max(len(groups), 1))
            groups = [tuple(sorted(group, key=taken.__getitem__)[:each]) for group in groups or [hardware.cpus]]
        cpus = tuple(sorted(cpu for group in groups for cpu in group))
        return Limits(cpu, memory, cpus, tuple(sorted({cell.node for cell in cells})))

    def plan(self, job: Job, folder: JobFolder, limits: Limits) -> JobPlan:
        """Raises `Invalid` if this host cannot run it."""
        run, served = job.run, self.settings.served
        if served and job.tenant not in served:
            raise Invalid(f"its host's agent does not run the jobs of {job.tenant}; see its --tenant")
        facts = {
            MARK: job.key,
            "RINGYARD_REQUEST_ID": job.request,
            "RINGYARD_TENANT": job.tenant,
            "RINGYARD_MEMBER": job.member,
            "RINGYARD_INDEX": str(job.index),
            "RINGYARD_HOST": self.settings.name,
        }
        command = ["/bin/sh", "-c", run["shell"]] if "shell" in run else list(run.get("command", ()))
        if _is_container(job):
            return self._container(job, folder, limits, command, facts)
        # An empty list of devices hides them all from a job that was granted none.
        facts["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in self._gpus(job)) or ",".join(map(str, job.gpus))
        if "service" in run:
            return self._service(job, folder, facts)
        account = account_for(self.settings, job.tenant)
        return JobPlan(
            main=JobStep(command[0], command),
            environment=_base_environment(account, str(folder.work)) | run.get("env", {}) | facts,
            folder=run.get("workdir") or str(folder.work),
            account=_to_become(account),
            cgroup=self._cgroup(job),
        )

    def _container(
        self, job: Job, folder: JobFolder, limits: Limits, command: list[str], facts: dict[str, str]
    ) -> JobPlan:
        engine, run, name, before = self.engine, job.run, f"ringyard-{job.key}", []
        if engine is None:
            raise Invalid("neither Docker nor Podman answers on its host")
        if len(self._gpus(job)) != len(job.gpus):
            raise Invalid("it was granted GPUs that nvidia-smi does not list on its host")
        if engine.reads_from_host(image := run.get("image", "")):
            raise Invalid(f"{engine.name} would read the image {image} from its host's files; name one in a registry")
        if "dockerfile" in run:
            context = folder.path / "context"
            context.mkdir(mode=0o700, exist_ok=True)
            (context / "Dockerfile").write_text(run["dockerfile"], encoding="utf-8")
            image = f"{BUILT}:{hashlib.sha256((job.tenant + ' ' + run['dockerfile']).encode()).hexdigest()[:32]}"
            before.append(_step(engine.build(image, context)))
        # Where NVIDIA's runtime is the default, this variable hands out devices, and CUDA's images set it to `all`.
        inside = {name: value for name, value in run.get("env", {}).items() if name != _NVIDIA_DEVICES} | facts
        inside |= {} if job.gpus else {_NVIDIA_DEVICES: "void"}
        write_variables(variables := folder.path / "variables", inside)
        program, *arguments = command or ["", *run.get("args", ())]
        workdir = run.get("workdir", "")
        return JobPlan(
            main=_step(engine.run(name, image, program, arguments, variables, workdir, limits, self._gpus(job))),
            environment=tokenless_environment() | {MARK: job.key},
            folder="/",
            before=before,
            after=[_step(engine.remove(name))],
            engine=engine.name,
            container=name,
        )

    def _service(self, job: Job, folder: JobFolder, facts: dict[str, str]) -> JobPlan:
        wanted = parse_service(job.run["service"], "")
        account = account_for(self.settings, job.tenant, wanted.user, wanted.group)
        home = account.home or str(folder.work)
        host = {"H": self.settings.name, "m": self.hardware.machine_id, "h": home, "u": account.name, "t": "/run"}
        service = parse_service(job.run["service"], "", host)
        steps = {
            key: [JobStep(each.program, each.arguments, each.may_fail, expands=not each.literal) for each in commands]
            for key, commands in service.commands.items()
        }
        required = [_step(["systemctl", "is-active", "--quiet", "--", name]) for name in service.requires]
        *earlier, main = steps["ExecStart"]
        return JobPlan(
            main=main,
            environment=_base_environment(account, home) | service.environment | facts,
            environment_files=service.environment_files,
            overrides=job.run.get("env", {}) | facts,
            folder=_working_folder(service.folder, home) or job.run.get("workdir") or str(folder.work),
            conditions=service.conditions,
            host_names=[self.settings.name, socket.gethostname(), self.hardware.machine_id],
            checks=steps["ExecCondition"],
            before=[*required, *steps["ExecStartPre"], *earlier],
            beside=steps["ExecStartPost"],
            stop=steps["ExecStop"],
            after=steps["ExecStopPost"],
            account=_to_become(account),
            restrictions=service.restrictions,
            cgroup=self._cgroup(job),
            service=True,
            waits=service.type in ("forking", "oneshot"),
            forks=service.type == "forking",
            remains=service.remains,
            restart=service.restart,
            restart_seconds=service.restart_seconds,
            start_seconds=service.start_seconds,
            stop_seconds=service.stop_seconds,
            stop_signal=service.stop_signal,
            notes=[f"these settings have no effect: {', '.join(service.ignored)}"] if service.ignored else [],
        )

    def _gpus(self, job: Job) -> list[Gpu]:
        gpus = self.hardware.gpus  # With overcommit, the numbers go on past the devices.
        return [gpus[number % len(gpus)] for number in job.gpus] if gpus else []

    def _cgroup(self, job: Job) -> str:
        return str(self.settings.cgroup / f"job-{job.key}") if self.settings.cgroup else ""


def quota_admission(job: Job) -> tuple[float, int]:
    """The cores and bytes that it may use; 0 for no limit."""
    return float(job.limits.get("cpu", 0)), int(job.limits.get("memory", 0))


def _is_container(job: Job) -> bool:
    return "image" in job.run or "dockerfile" in job.run


def _step(command: list[str]) -> JobStep:
    return JobStep(shutil.which(command[0]) or command[0], command)


def _to_become(account: Account) -> Account | None:
    return account if os.getuid() == 0 else None


def _base_environment(account: Account, home: str) -> dict[str, str]:
    """Little of the agent's own, which holds its token."""
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    return {"PATH": os.defpath, "HOME": home, "USER": account.name, "LOGNAME": account.name} | inherited


def _working_folder(setting: str, home: str) -> str:
    folder = home if setting.lstrip("-") == "~" else setting.removeprefix("-")
    return "" if setting.startswith("-") and not Path(folder).is_dir() else folder
