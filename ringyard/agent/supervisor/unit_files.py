"""What a unit reads on its host: its environment files, and the paths that its conditions test.

All is read as the job's user, or a unit could ask for the file that holds the agent's token. A path that this user may
not read is an error, and never taken for one that is absent.
"""

import contextlib
import errno
import fnmatch
import glob
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from ringyard.agent.job_folder import Account, JobPlan
from ringyard.inventory.services import Condition, parse_environment_file

_FILE_BYTES = 2**17
_WILDCARD = re.compile(r"[*?[]")
_ABSENT = (FileNotFoundError, NotADirectoryError)
_PATH_TESTS: dict[str, Callable[[Path], object]] = {
    "PathExists": Path.stat,
    "PathExistsGlob": lambda path: _matches(str(path)),
    "PathIsDirectory": Path.is_dir,
    "PathIsSymbolicLink": Path.is_symlink,
    "DirectoryNotEmpty": lambda path: any(path.iterdir()),
    "FileNotEmpty": lambda path: path.is_file() and path.stat().st_size,
    "FileIsExecutable": lambda path: path.is_file() and path.stat().st_mode & 0o111,
}


def environment_of(plan: JobPlan) -> dict[str, str]:
    """For a step that starts now. Raises `OSError` if a file cannot be read."""
    environment = dict(plan.environment)
    for setting in plan.environment_files:
        pattern = setting.removeprefix("-")
        with _acting_as(plan.account), contextlib.suppress(*_ABSENT if pattern != setting else ()):
            for path in _matches(pattern) or [pattern]:
                environment |= parse_environment_file(_text_of(path))
    return environment | plan.overrides


def unmet(plan: JobPlan, kind: str) -> Condition | None:
    """The first `Condition` or `Assert` that fails. Of those that begin with `|`, one has to hold."""
    conditions = [each for each in plan.conditions if each.setting.startswith(kind)]
    with _acting_as(plan.account):
        failed = [each for each in conditions if _holds(each, kind, plan.host_names) == each.negated]
    if any(each.value.startswith("|") and each not in failed for each in conditions):
        failed = [each for each in failed if not each.value.startswith("|")]
    return next(iter(failed), None)


def _holds(condition: Condition, kind: str, host_names: list[str]) -> bool:
    if (test := condition.setting.removeprefix(kind)) == "Host":
        return any(fnmatch.fnmatchcase(name.lower(), condition.subject.lower()) for name in host_names)
    try:
        return bool(_PATH_TESTS[test](Path(condition.subject)))
    except _ABSENT:
        return False


def _matches(pattern: str) -> list[str]:
    if wildcard := _WILDCARD.search(pattern):  # glob takes a folder that it may not list for an empty one.
        os.scandir(pattern[: pattern.rindex("/", 0, wildcard.start()) + 1]).close()
        return sorted(glob.glob(pattern))  # noqa: PTH207
    Path(pattern).lstat()
    return [pattern]


def _text_of(path: str) -> str:
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK)) as file:  # It may be a pipe.
        data = file.read(_FILE_BYTES + 1) or b""
    if len(data) > _FILE_BYTES:
        raise OSError(errno.EFBIG, f"larger than the limit of {_FILE_BYTES} bytes", path)
    return data.decode("utf-8", "surrogateescape").removeprefix("\ufeff")  # No codec to import as the user.


@contextlib.contextmanager
def _acting_as(account: Account | None) -> Iterator[None]:
    """Only the effective ids change, so the job's processes still cannot signal the supervisor."""
    with contextlib.ExitStack() as undoing:
        if account:
            undoing.callback(os.setgroups, os.getgroups())
            undoing.callback(os.setegid, os.getegid())
            undoing.callback(os.seteuid, os.geteuid())
            os.setgroups(account.groups)
            os.setegid(account.gid)
            os.seteuid(account.uid)
        yield
