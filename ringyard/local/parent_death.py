"""The parent-death wrapper, `python parent_death.py PARENT_PID PROGRAM [ARGUMENT...]`: it dies with its parent.

This is a script of its own because running Python between fork and exec is unsafe in a parent with threads.
Only Linux has a parent-death signal; elsewhere the command just runs.
"""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def main(parent_pid: int, command: list[str]) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        sys.exit("the parent process has already ended")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on.
    try:
        os.execvp(command[0], command)
    except OSError as error:
        hint = "; check its #! line, and that its lines do not end in CRLF" if os.access(command[0], os.F_OK) else ""
        print(f"ringyard: cannot run {command[0]}: {error.strerror}{hint}", file=sys.stderr)
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)  # As a shell does.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
