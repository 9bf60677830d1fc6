"""The lease wrapper runs a command while a replica vouches for it: `python lease_wrapper.py LEASE_SECONDS PROGRAM...`.

The replica writes to standard input now and then. The command and all that it started end when that pipe closes, as it
does even on kill -9, or falls silent for the lease: a replica that is paused loses the lead, but could not say so.
This script exits with the command's status, or 128 plus its signal.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

_PARENT_DEATH = Path(__file__).parents[1] / "local" / "parent_death.py"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1.0


def main(lease_seconds: float, command: list[str]) -> int:
    asked_to_stop: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: asked_to_stop.append(number))
    wrapped = [sys.executable, "-I", "-S", str(_PARENT_DEATH), str(os.getpid()), *command]
    child = subprocess.Popen(wrapped, stdin=subprocess.DEVNULL, stdout=sys.stderr, process_group=0)
    deadline = time.monotonic() + lease_seconds
    while not asked_to_stop and not _has_ended(child.pid):
        if select.select([0], [], [], _POLL_SECONDS)[0]:
            if not os.read(0, 4096):
                break
            deadline = time.monotonic() + lease_seconds
        elif time.monotonic() > deadline:
            with contextlib.suppress(OSError):
                print(f"ending {command[0]}: its replica was silent for {lease_seconds:.1f} s", file=sys.stderr)
            break
    if asked_to_stop:
        _signal_group(child.pid, signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while not _has_ended(child.pid) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)
    _signal_group(child.pid, signal.SIGKILL)
    child.kill()  # It may have left its group.
    status = child.wait()
    return status if status >= 0 else 128 - status


def _has_ended(pid: int) -> bool:
    """The child is left unreaped, so that the number of its group cannot pass to another process."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def _signal_group(leader: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


if __name__ == "__main__":
    sys.exit(main(float(sys.argv[1]), sys.argv[2:]))
