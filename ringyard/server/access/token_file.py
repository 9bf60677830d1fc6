"""Read and change the tokens file. Light to import."""

import contextlib
import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from pathlib import Path

from ringyard.server.access.tokens import FILE_BYTES, Entry, parse_tokens, tokens_text
from scheduler.errors import Invalid


def read_tokens(path: Path) -> list[Entry]:
    try:
        with path.open("rb") as file:
            return parse_tokens(file.read(FILE_BYTES + 1))
    except FileNotFoundError:
        raise Invalid(f"--tokens: {path} does not exist; `ringyard token create` makes it") from None
    except OSError as error:
        raise Invalid(f"--tokens: cannot read {path}: {error.strerror}") from None
    except Invalid as error:
        raise Invalid(f"--tokens: {path}: {error.detail}") from None


@contextlib.contextmanager
def editing_tokens(path: Path) -> Iterator[list[Entry]]:
    """Change the list in place. Editors take turns, and a reader sees the old file or the new one."""
    path = path.resolve()
    try:
        folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    except OSError as error:
        raise Invalid(f"--tokens: cannot open the folder {path.parent}: {error.strerror}") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        entries = read_tokens(path) if path.exists() else []
        yield entries
        _replace(path, tokens_text(entries))
        os.fsync(folder)
    finally:
        os.close(folder)


def _replace(path: Path, text: bytes) -> None:
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            if path.exists():  # A replica that could no longer read the file would keep a revoked token.
                before = path.stat()
                os.fchown(descriptor, before.st_uid, before.st_gid)
                os.fchmod(descriptor, stat.S_IMODE(before.st_mode))
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)
