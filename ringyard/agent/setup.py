"""Before an agent starts: refuse settings that cannot work, and prepare its cgroup."""

import ctypes
import os
import pwd
import shutil
import stat
import sys
from pathlib import Path

from ringyard.agent.accounts import has_tenant_ids
from ringyard.agent.custom_readings import check_source, is_loopback
from ringyard.agent.settings import AgentSettings
from ringyard.agent.troubles import log
from scheduler.errors import Invalid
from scheduler.names import shown

_SHORTEST_INTERVAL_SECONDS = 0.1
_PR_SET_DUMPABLE = 4


def default_folder(name: str) -> Path:
    if os.getuid() == 0:  # Not under its home, through which a job's user could not pass.
        return Path("/var/lib/ringyard-agent", name)
    return Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "ringyard-agent", name)


def prepare(settings: AgentSettings) -> None:
    if settings.interval_seconds < _SHORTEST_INTERVAL_SECONDS:
        raise Invalid(f"--interval: must be at least {_SHORTEST_INTERVAL_SECONDS:g}s")
    if settings.grace_seconds < 2 * settings.interval_seconds:
        raise Invalid("--grace: must be at least two intervals, or one late heartbeat would lose the host")
    if not settings.disk.is_dir():
        raise Invalid(f"--disk: {settings.disk} is not a folder")
    for source in settings.sources:
        check_source(source)
    if settings.listen and not is_loopback(settings.listen[0]):
        raise Invalid("--listen: takes no token, so it must be a loopback address, such as 127.0.0.1:7390")
    if len(settings.engines) == 1 and not shutil.which(settings.engines[0]):
        raise Invalid(f"--engine: {settings.engines[0]} is not on PATH")
    if (settings.job_user or settings.unit_users or settings.tenants or settings.cgroup) and not settings.work:
        raise Invalid("--job-user, --unit-user, --tenant and --cgroup are for jobs; add --work")
    if settings.work:
        _prepare_users(settings)
    if settings.cgroup:
        _open_cgroup(settings.cgroup)


def _prepare_users(settings: AgentSettings) -> None:
    if settings.job_user:
        _check_user(settings.job_user, "--job-user")
    for _, user in settings.unit_users:
        _check_user(user, "--unit-user")
    if settings.separates and not has_tenant_ids():
        raise Invalid("--work: this user namespace lacks the ids that tenants run under; name one user with --job-user")
    if os.getuid() != 0:
        _hide_own_memory()
    elif closed := [each for each in (settings.data, *settings.data.parents) if _is_closed(each)]:
        log.warning("jobs cannot reach their HOME, as %s is closed to other users; move --data", closed[0])
    if settings.served:
        log.info("running only the jobs of the tenant %s; --tenant changes that", ", ".join(settings.served))


def _is_closed(folder: Path) -> bool:
    return folder.exists() and not folder.stat().st_mode & stat.S_IXOTH


def _hide_own_memory() -> None:
    """Or any process of its user could read the token in /proc. Root still can."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, ctypes.c_ulong(0), 0, 0, 0)


def _check_user(name: str, flag: str) -> None:
    try:
        pwd.getpwnam(name)
    except KeyError:
        raise Invalid(f"{flag}: there is no user {shown(name)}") from None
    if os.getuid() != 0:
        raise Invalid(f"{flag}: only root can run commands as another user")


def _open_cgroup(folder: Path) -> None:
    try:
        if (folder.parent / "cgroup.controllers").exists():
            folder.mkdir(exist_ok=True)
        if not {"cpu", "memory"} <= set((folder / "cgroup.controllers").read_text().split()):
            raise Invalid(f"--cgroup: {folder} lacks the cpu or the memory controller")
        (folder / "cgroup.subtree_control").write_text("+cpu +memory")
    except OSError as error:
        raise Invalid(
            f"--cgroup: {folder} must be a cgroup (v2) that the agent may write, without processes: {error.strerror}"
        ) from None
