"""The user that each tenant's commands run as. A root agent gives every tenant its own, and creates no account."""

import contextlib
import grp
import hashlib
import os
import pwd
from pathlib import Path

from ringyard.agent.job_folder import Account
from ringyard.agent.settings import AgentSettings
from scheduler.model.errors import Invalid

TENANT_IDS = range(2_010_000_000, 2_110_000_000)
"""Above what shadow, systemd and SSSD hand out by default, and below 2^31, which some programs read as negative."""

_ACCOUNT_PREFIX = "ringyard-job-"


def account_for(settings: AgentSettings, tenant: str, user: str = "", group: str = "") -> Account:
    """`user` and `group` are what a unit asks for. Raises `Invalid` if the tenant may not have them."""
    if (tenant, user) in settings.unit_users:
        account = _existing(user)
    elif settings.job_user:
        account = _existing(settings.job_user)
    else:
        account = _tenants_own(settings.data / "users", tenant) if settings.separates else _agents_own()
    if user not in ("", account.name, str(account.uid)):
        raise Invalid(f"User={user}: its agent needs --unit-user {tenant}={user}")
    if not group:
        return account
    gids = [gid for gid in (account.gid, *account.groups) if group in (str(gid), _group_name(gid))]
    if not gids or (os.getuid() != 0 and gids[0] != account.gid):
        raise Invalid(f"Group={group}: is not a group that the user {account.name} can run in on its host")
    return Account(account.name, account.uid, gids[0], account.groups, account.home)


def has_tenant_ids(root: Path = Path("/")) -> bool:
    """False in a user namespace that does not map them, as in a rootless container."""
    for name in ("uid_map", "gid_map"):
        with contextlib.suppress(FileNotFoundError):
            spans = [[*map(int, line.split())] for line in (root / "proc/self" / name).read_text().splitlines()]
            if not any(first <= TENANT_IDS.start and TENANT_IDS.stop <= first + count for first, _, count in spans):
                return False
    return True


def _tenants_own(folder: Path, tenant: str) -> Account:
    """Its id follows from its name, so that it is the same on every host that shares a file system."""
    name = _ACCOUNT_PREFIX + tenant
    with contextlib.suppress(KeyError):
        return _account(pwd.getpwnam(name))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    place = int.from_bytes(hashlib.sha256(tenant.encode()).digest())
    while not _claim(folder, number := TENANT_IDS[place % len(TENANT_IDS)], tenant):
        place += 1
    return Account(name, number, number)


def _claim(folder: Path, number: int, tenant: str) -> bool:
    """Whether the id is this tenant's now. A link is made whole or not at all, so no two tenants share an id."""
    for look_up in (pwd.getpwuid, grp.getgrgid):
        with contextlib.suppress(KeyError):
            look_up(number)
            return False
    link = folder / str(number)
    with contextlib.suppress(FileExistsError):
        link.symlink_to(tenant)
    return str(link.readlink()) == tenant


def _existing(name: str) -> Account:
    try:
        return _account(pwd.getpwnam(name))
    except KeyError:
        raise Invalid(f"its host has no user {name}") from None


def _agents_own() -> Account:
    try:
        entry = pwd.getpwuid(os.getuid())
    except KeyError:
        return Account(str(os.getuid()), os.getuid(), os.getgid())
    return Account(entry.pw_name, entry.pw_uid, os.getgid(), home=entry.pw_dir)


def _account(entry: pwd.struct_passwd) -> Account:
    groups = tuple(os.getgrouplist(entry.pw_name, entry.pw_gid))
    return Account(entry.pw_name, entry.pw_uid, entry.pw_gid, groups, entry.pw_dir)


def _group_name(gid: int) -> str:
    try:
        return grp.getgrgid(gid).gr_name
    except KeyError:
        return ""
