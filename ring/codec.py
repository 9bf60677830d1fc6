"""Records as stored: msgpack of `[format, body]`. A large body is compressed, and so is bytes.

A record is stamped with the oldest format that can hold it, not with the newest that its writer knows. So a newer
release writes nothing that an older one cannot read until something new is used, and `check_writable` can hold that
back. A record that may need more than the first format says so in a property, `needs_format`.
"""

import zlib
from typing import Any, TypeVar

import msgpack
import msgspec

from ring.errors import FormatTooNew, GaveUp

T = TypeVar("T")

FIRST_FORMAT = 1
FORMAT = 1
"""The newest format that this release reads and writes. docs/upgrades.md says how to raise it."""

_COMPRESS_ABOVE = 4096
_PACKER = msgpack.Packer()  # `packb` makes one, with a large buffer, for every call.


class UpgradeUnfinished(GaveUp):
    """The write needs a format that some member cannot read yet. Nothing was written."""


def pack(plain: object) -> bytes:
    packed: bytes = _PACKER.pack(plain)
    return packed


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def from_plain(plain: object, kind: type[T]) -> T:
    return msgspec.convert(plain, kind, builtin_types=(bytes,))


def format_for(record: object) -> int:
    return getattr(record, "needs_format", FIRST_FORMAT)


def format_of(data: bytes) -> int:
    """The stamp of an encoded record, which msgpack puts in the second byte for any number below 128."""
    return data[1] if len(data) > 1 else FIRST_FORMAT


def encode(record: object, *, compress: bool = True) -> bytes:
    number, body = format_for(record), to_plain(record)
    data = pack((number, body))
    if compress and len(data) > _COMPRESS_ABOVE:
        data = msgpack.packb((number, zlib.compress(msgpack.packb(body), 1)))
    return data


def decode(data: bytes, kind: type[T]) -> T:
    return from_plain(unpack(data), kind)


def unpack(data: bytes) -> Any:
    """A record's body, as plain data."""
    number, body = msgpack.unpackb(data)
    if number > FORMAT:
        raise too_new(number, FORMAT)
    return msgpack.unpackb(zlib.decompress(body)) if isinstance(body, bytes) else body


def too_new(stored: int, newest: int) -> FormatTooNew:
    return FormatTooNew(
        f"the cluster stores format {stored}, but this release reads only up to {newest}. "
        f"Nothing was written. Install a release that reads format {stored}"
    )


def check_writable(number: int, level: int) -> None:
    """`level` is the ring record's format."""
    if number > level:
        raise UpgradeUnfinished(
            f"this needs format {number}, but the cluster writes format {level} until every replica reads a newer "
            "one. Nothing was written. Finish the upgrade, then send it again"
        )
