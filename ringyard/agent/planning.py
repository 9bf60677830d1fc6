"""The job planner: from a job to its supervisor's steps."""

import hashlib
import json
import math
import os
import shutil
import socket
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ringyard import Job
from ringyard.agent.accounts import account_for
from ringyard.agent.engines import BUILT, MOUNT, Engine, write_variables
from ringyard.agent.hardware import Gpu, Hardware
from ringyard.agent.inputs import read_secrets, write_files
from ringyard.agent.job_folder import MARK, Account, JobFolder, JobPlan, JobStep, Limits
from ringyard.agent.programs import tokenless_environment
from ringyard.agent.settings import AgentSettings
from ringyard.inventory.services import parse_service
from scheduler.model.errors import Invalid
from scheduler.model.jobs import STOP_SECONDS

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")
_NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class JobPlanner:
    """Turns a job into the steps that its supervisor runs, and what it may use into limits."""

    settings: AgentSettings
    hardware: Hardware
    engine: Engine | None

    def limits(self, job: Job, others: Iterable[Limits]) -> Limits:
        """Where nothing can throttle it, a command is kept to as many cores as it may use: the least taken ones."""
        hardware, (cpu, memory) = self.hardware, job_limits(job)
        cells = [hardware.cells[cell] for cell in job.cells if cell < len(hardware.cells)]
        groups = [cell.cpus for cell in cells]
        if cpu and not (self.settings.cgroup or is_container(job)):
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
            "RINGYARD_HOSTS": job.hosts,
            "RINGYARD_COUNT": str(job.count),
            "RINGYARD_ATTEMPT": str(job.retries),
        }
        if job.array_index is not None:
            facts["RINGYARD_ARRAY_INDEX"] = str(job.array_index)
        facts = read_secrets(job, self.settings.secrets) | facts
        command = ["/bin/sh", "-c", run["shell"]] if "shell" in run else list(run.get("command", ()))
        if is_container(job):
            return self._container(job, folder, limits, command, facts)
        # An empty list of devices hides them all from a job that was granted none.
        facts["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in self._gpus(job)) or ",".join(map(str, job.gpus))
        if "service" in run:
            return self._service(job, folder, facts)
        account = account_for(self.settings, job.tenant)
        write_files(folder.work, run.get("files", {}), _to_become(account))
        return JobPlan(
            main=JobStep(command[0], command),
            environment=_base_environment(account, str(folder.work)) | run.get("env", {}) | facts,
            folder=run.get("workdir") or str(folder.work),
            account=_to_become(account),
            cgroup=self._cgroup(job),
            stop_seconds=_stop_seconds(job),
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
        files, context, mounted = run.get("files", {}), folder.path / "context", None
        if "dockerfile" in run:
            write_files(context, files := files | {"Dockerfile": run["dockerfile"]})
            image = f"{BUILT}:{hashlib.sha256(json.dumps([job.tenant, files]).encode()).hexdigest()[:32]}"
            before.append(_step(engine.build(image, context)))
        elif files:  # Open to the image's user, inside a folder that is closed to the host's.
            context.mkdir(mode=0o700, exist_ok=True)
            write_files(mounted := context / "files", files, mode=0o755)
        # Where NVIDIA's runtime is the default, this variable hands out devices, and CUDA's images set it to `all`.
        inside = {name: value for name, value in run.get("env", {}).items() if name != _NVIDIA_DEVICES} | facts
        inside |= {} if job.gpus else {_NVIDIA_DEVICES: "void"}
        for variable, secret in run.get("secrets", {}).items():
            if set(inside.get(variable, "")) & {"\n", "\r"}:
                raise Invalid(f"the secret {secret} has several lines, which a container's variable cannot hold")
        write_variables(folder.variables, inside)
        program, *arguments = command or ["", *run.get("args", ())]
        workdir, gpus = run.get("workdir", MOUNT if mounted else ""), self._gpus(job)
        return JobPlan(
            main=_step(engine.run(name, image, program, arguments, folder.variables, workdir, limits, gpus, mounted)),
            environment=tokenless_environment() | {MARK: job.key},
            folder="/",
            before=before,
            after=[_step(engine.remove(name))],
            engine=engine.name,
            container=name,
            stop_seconds=_stop_seconds(job),
        )

    def _service(self, job: Job, folder: JobFolder, facts: dict[str, str]) -> JobPlan:
        wanted = parse_service(job.run["service"], "")
        account = account_for(self.settings, job.tenant, wanted.user, wanted.group)
        home = account.home or str(folder.work)
        write_files(folder.work, job.run.get("files", {}), _to_become(account))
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


def job_limits(job: Job) -> tuple[float, int]:
    """The cores and bytes that it may use; 0 for no limit."""
    return float(job.limits.get("cpu", 0)), int(job.limits.get("memory", 0))


def is_container(job: Job) -> bool:
    return "image" in job.run or "dockerfile" in job.run


def _stop_seconds(job: Job) -> float:
    return float(job.run.get("stop_timeout", STOP_SECONDS))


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
