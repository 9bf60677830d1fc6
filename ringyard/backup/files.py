"""Backups on disk: replaced whole or not at all, and read from a copy that nothing can change meanwhile."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from ringyard.backup.framing import EXPANDED_BYTES, MAGIC, check_magic
from scheduler.errors import Invalid, TooLarge

_BLOCK_BYTES = 2**20


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that only its owner can read. It takes the place of `path` if the block ends well."""
    if path.exists() and not path.is_file():
        raise Invalid(f"{path} is not a regular file; a backup is written beside its place, and renamed")
    target = Path(os.path.realpath(path))
    try:
        descriptor, partial = tempfile.mkstemp(".partial", f".{target.name[:100]}.", target.parent)
    except OSError as error:
        raise Invalid(f"cannot write in {target.parent}: {error.strerror}") from None
    try:
        with os.fdopen(descriptor, "w+b") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        Path(partial).replace(target)
    finally:
        Path(partial).unlink(missing_ok=True)
    folder = os.open(target.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


@contextlib.contextmanager
def private_copy(path: Path) -> Iterator[IO[bytes]]:
    """A restore reads its file several times, and must send what it checked. This also lets `path` be a pipe."""
    try:
        original = path.open("rb")
    except OSError as error:
        raise Invalid(f"cannot read it: {error.strerror}") from None
    with original, tempfile.TemporaryFile() as copy:
        block = original.read(len(MAGIC))
        check_magic(block)
        while block:
            copy.write(block)
            if copy.tell() > EXPANDED_BYTES:
                raise TooLarge(f"the backup is larger than the limit of {EXPANDED_BYTES} bytes")
            block = original.read(_BLOCK_BYTES)
        yield copy
