"""Bearer tokens, and the file that lists them. Light to import.

A token has 256 random bits, so its plain SHA-256 cannot be searched. The file is one JSON document, so no part of it
can pass for the whole.
"""

import contextlib
import fcntl
import hashlib
import hmac
import os
import re
import secrets
import stat
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from ringyard.api.decoding import decode
from ringyard.api.roles import Caller, Role
from scheduler.model.errors import Invalid
from scheduler.model.names import check_name

FILE_BYTES = 64 * 2**20
_PREFIX = "ry_"
_SHA256 = re.compile(r"[0-9a-f]{64}")
_INDEX_CHARS = 32
_BOUND_BY = {"tenant": (Role.SUBMITTER, Role.EXECUTOR), "host": (Role.AGENT,)}


class TokenEntry(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True, kw_only=True):
    name: str
    role: Role
    tenant: str | None = None
    host: str | None = None
    sha256: str


class _File(msgspec.Struct, forbid_unknown_fields=True):
    tokens: list[TokenEntry]


class Keyring:
    """The tokens in force."""

    def __init__(self, entries: Sequence[TokenEntry]) -> None:
        self.replace(entries)

    def replace(self, entries: Sequence[TokenEntry]) -> None:
        self._known = {
            entry.sha256[:_INDEX_CHARS]: (entry.sha256, Caller(entry.name, entry.role, entry.tenant, entry.host))
            for entry in entries
        }

    def find(self, token: str) -> Caller | None:
        # The look-up's timing depends only on half of the hash. The whole is compared in constant time.
        presented = hash_token(token)
        expected, caller = self._known.get(presented[:_INDEX_CHARS], ("", None))
        return caller if hmac.compare_digest(expected, presented) else None


def new_token() -> str:
    return _PREFIX + secrets.token_urlsafe(32)


def hash_token(token: str) -> str:
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


def check_entry(entry: TokenEntry, prefix: str) -> None:
    """`prefix` goes before a field's name in an error."""
    for field, value in (("tenant", entry.tenant), ("host", entry.host)):
        if value is None and entry.role in _BOUND_BY[field]:
            raise Invalid(f"{prefix}{field}: the role {entry.role} needs one")
        if value is not None and entry.role not in _BOUND_BY[field]:
            raise Invalid(f"{prefix}{field}: only the role {' or '.join(_BOUND_BY[field])} takes one")
        if value is not None:
            check_name(value, prefix + field)
    if not _SHA256.fullmatch(entry.sha256):  # Not shown: it may be a token, pasted by mistake.
        raise Invalid(f"{prefix}sha256: must be 64 hexadecimal digits in lower case")


def parse_tokens(data: bytes) -> list[TokenEntry]:
    if len(data) > FILE_BYTES:
        raise Invalid(f"the file is larger than the limit of {FILE_BYTES} bytes")
    try:
        entries = decode(data, _File).tokens
    except Invalid as error:
        raise Invalid(error.detail.replace("the body", "the file")) from None
    seen: set[tuple[str, str]] = set()
    for index, entry in enumerate(entries):
        check_name(entry.name, f"tokens[{index}].name")
        check_entry(entry, f"tokens[{index}].")
        for key in (("name", entry.name), ("sha256", entry.sha256)):
            if key in seen:
                raise Invalid(f"tokens[{index}].{key[0]}: an earlier token has the same")
            seen.add(key)
    return entries


def tokens_text(entries: Sequence[TokenEntry]) -> bytes:
    return msgspec.json.format(msgspec.json.encode(_File(list(entries)))) + b"\n"


def read_tokens(path: Path) -> list[TokenEntry]:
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
def editing_tokens(path: Path) -> Iterator[list[TokenEntry]]:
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
