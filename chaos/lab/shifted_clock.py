"""`python -m chaos.lab.shifted_clock FILE ARGUMENT...` runs `ringyard` with a wall clock that another process can move.

FILE holds the clock's error in seconds. Monotonic time is left alone, as it is when a machine's clock is set.
"""

import mmap
import struct
import sys
import time
from pathlib import Path

_ERROR = struct.Struct("d")


def set_error(file: Path, seconds: float) -> None:
    file.touch()
    with file.open("r+b") as opened:  # Truncating it would crash a process that has it mapped.
        opened.write(_ERROR.pack(seconds))


def _main() -> None:
    with Path(sys.argv.pop(1)).open("rb") as file:
        error = mmap.mmap(file.fileno(), _ERROR.size, access=mmap.ACCESS_READ)
    true_ns = time.time_ns
    time.time_ns = lambda: true_ns() + int(_ERROR.unpack(error)[0] * 1e9)
    time.time = lambda: time.time_ns() / 1e9

    from ringyard.cli.main import main  # Only now, since modules keep references to `time.time`.

    main()


if __name__ == "__main__":
    _main()
