"""Turn a job into the steps that its supervisor runs, and its grant into limits."""

import hashlib
import math
import os
import pwd
import shutil
import subprocess
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from ringyard import Job
from ringyard.agent.engines import BUILT, Engine
from ringyard.agent.hardware import Gpu, Hardware
from ringyard.agent.job_folder import JobFolder
from ringyard.agent.job_plan import MAIN_PID, MARK, Limits, Plan, Step
from ringyard.agent.programs import tokenless_environment
from ringyard.agent.settings import AgentSettings
from ringyard.inventory.services import Service, parse_environment_file, parse_service
from scheduler.errors import Invalid

_INHERITED = ("PATH", "LANG", "LC_ALL", "TZ")
_NVIDIA_DEVICES = "NVIDIA_VISIBLE_DEVICES"
_ENVIRONMENT_FILE_BYTES, _READ_SECONDS = 2**17, 5.0


@dataclass(frozen=True)
class Planner:
    settings: AgentSettings
    hardware: Hardware
    engine: Engine | None

    def limits(self, job: Job, others: Iterable[Limits]) -> Limits:
        """Where nothing can throttle it, a command is kept to as many cores as it was granted: the least taken ones."""
        hardware, cpu = self.hardware, float(job.resources.get("cpu", 0))
        cells = [hardware.cells[cell] for cell in job.cells if cell < len(hardware.cells)]
        groups = [cell.cpus for cell in cells]
        if cpu and not (self.settings.cgroup or _is_container(job)):
            taken = Counter[int]()
            for other in others:
                taken.update(dict.fromkeys(other.cpus, round(1000 * other.cpu / max(len(other.cpus), 1))))
            each = math.ceil(cpu / max(len(groups), 1))
            groups = [tuple(sorted(group, key=taken.__getitem__)[:each]) for group in groups or [hardware.cpus]]
        cpus = tuple(sorted(cpu for group in groups for cpu in group))
        return Limits(cpu, int(job.resources.get("memory", 0)), cpus, tuple(cell.node for cell in cells))

    def plan(self, job: Job, folder: JobFolder, limits: Limits) -> Plan:
        """Raises `Invalid` if this host cannot run it."""
        run = job.run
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
        return Plan(
            main=Step(command[0], command),
            environment=_base_environment(self.settings.job_user, folder.work) | run.get("env", {}) | facts,
            folder=run.get("workdir") or str(folder.work),
            user=self.settings.job_user,
            cgroup=self._cgroup(job),
        )

    def _container(
        self, job: Job, folder: JobFolder, limits: Limits, command: list[str], facts: dict[str, str]
    ) -> Plan:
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
        return Plan(
            main=_step(engine.run(name, image, command, inside, run.get("workdir", ""), limits, self._gpus(job))),
            environment=tokenless_environment() | {MARK: job.key},
            folder="/",
            before=before,
            after=[_step(engine.remove(name))],
            engine=engine.name,
            container=name,
        )

    def _service(self, job: Job, folder: JobFolder, facts: dict[str, str]) -> Plan:
        wanted = parse_service(job.run["service"], "").user
        user = self.settings.job_user or (wanted if os.getuid() == 0 else "")
        base = _base_environment(user, None)
        host = {
            "H": self.settings.name,
            "m": self.hardware.machine_id,
            "h": base["HOME"],
            "u": base["USER"],
            "t": "/run",
        }
        service = parse_service(job.run["service"], "", host)
        environment = base | service.environment | _from_files(service, user) | job.run.get("env", {}) | facts
        steps = {
            key: [Step(each.words[0], each.arguments(environment | _main_pid(key)), each.may_fail) for each in commands]
            for key, commands in service.commands.items()
        }
        ignored = [*service.ignored, *(["User"] if wanted and wanted != base["USER"] else [])]
        *earlier, main = steps["ExecStart"]
        return Plan(
            main=main,
            environment=environment,
            folder=_working_folder(service.folder, base["HOME"]) or job.run.get("workdir") or str(folder.work),
            before=[*steps["ExecStartPre"], *earlier],
            beside=steps["ExecStartPost"],
            stop=steps["ExecStop"],
            after=steps["ExecStopPost"],
            user=user,
            cgroup=self._cgroup(job),
            service=True,
            waits=service.type in ("forking", "oneshot"),
            forks=service.type == "forking",
            remains=service.remains,
            restart=service.restart,
            restart_seconds=service.restart_seconds,
            stop_seconds=service.stop_seconds,
            notes=[f"these settings are not applied: {', '.join(ignored)}"] if ignored else [],
        )

    def _gpus(self, job: Job) -> list[Gpu]:
        gpus = self.hardware.gpus  # With overcommit, the numbers go on past the devices.
        return [gpus[number % len(gpus)] for number in job.gpus] if gpus else []

    def _cgroup(self, job: Job) -> str:
        return str(self.settings.cgroup / f"job-{job.key}") if self.settings.cgroup else ""


def _is_container(job: Job) -> bool:
    return "image" in job.run or "dockerfile" in job.run


def _step(command: list[str]) -> Step:
    return Step(shutil.which(command[0]) or command[0], command)


def _main_pid(setting: str) -> Mapping[str, str]:
    return {"MAINPID": MAIN_PID} if setting in ("ExecStartPost", "ExecStop") else {}


def _base_environment(user: str, home: Path | None) -> dict[str, str]:
    """Little of the agent's own, which holds its token."""
    try:
        account = pwd.getpwnam(user) if user else pwd.getpwuid(os.getuid())
        name, own_home = account.pw_name, account.pw_dir
    except KeyError:
        if user:
            raise Invalid(f"its host has no user {user}") from None
        name, own_home = str(os.getuid()), "/"
    inherited = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    return {"PATH": os.defpath, "HOME": str(home or own_home), "USER": name, "LOGNAME": name} | inherited


def _working_folder(setting: str, home: str) -> str:
    folder = home if setting.lstrip("-") == "~" else setting.removeprefix("-")
    return "" if setting.startswith("-") and not Path(folder).is_dir() else folder


def _from_files(service: Service, user: str) -> dict[str, str]:
    """They are read as the job's user, or a unit could ask for the file that holds the agent's token."""
    environment: dict[str, str] = {}
    account = pwd.getpwnam(user) if user else None
    for setting in service.environment_files:
        path = setting.removeprefix("-")
        try:
            text = subprocess.check_output(
                ["head", "-c", str(_ENVIRONMENT_FILE_BYTES), "--", path],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={},
                timeout=_READ_SECONDS,
                user=account and account.pw_uid,
                group=account and account.pw_gid,
                extra_groups=account and os.getgrouplist(user, account.pw_gid),
            )
        except (OSError, subprocess.SubprocessError):
            if path == setting:
                raise Invalid(f"the EnvironmentFile {path} cannot be read on its host") from None
        else:
            environment |= parse_environment_file(text.decode("utf-8-sig", "replace"))
    return environment
