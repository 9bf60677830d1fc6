"""A worker process: reads problems from its input and writes verdicts, until its parent ends."""

import ctypes
import importlib
import os
import pickle
import signal
import struct
import sys
import threading
import time

from scheduler.solver import stages

LENGTH = struct.Struct("!Q")

_PR_SET_PDEATHSIG = 1
_NICENESS = 10  # A tenth of a replica's weight. At the lowest priority, a busy machine would decide no set.
_WATCH_SECONDS = 0.5


def framed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(body)) + body


def main(parent_pid: int) -> None:
    _die_with(parent_pid)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's to handle.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # What a library prints must not pass for a reply.
    importlib.import_module("scheduler.solver.portfolio")  # Now, and not within a budget.
    os.nice(_NICENESS)
    reply: object = "ready"
    while True:
        replies.write(framed(reply))
        replies.flush()
        header = sys.stdin.buffer.read(LENGTH.size)
        if len(header) < LENGTH.size:
            return
        problem, deadline = pickle.loads(sys.stdin.buffer.read(*LENGTH.unpack(header)))
        reply = stages.solve(problem, deadline - time.monotonic())


def _die_with(parent_pid: int) -> None:
    def watch() -> None:
        while os.getppid() == parent_pid:
            time.sleep(_WATCH_SECONDS)
        os._exit(1)

    if sys.platform != "linux":
        threading.Thread(target=watch, daemon=True).start()
        return
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent_pid:
        sys.exit("the parent process has already ended")


if __name__ == "__main__":
    main(int(sys.argv[1]))
