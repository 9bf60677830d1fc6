"""One process at a time in a data folder."""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from ring.errors import Fault


@contextlib.contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and hold it. The lock ends with the process, however that ends."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        lock = (folder / "lock").open("a")
    except OSError as error:
        raise Fault(f"cannot use {folder} as a data folder: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Fault(f"the data folder {folder} is in use by another Ringyard; stop it or choose another") from None
        yield
