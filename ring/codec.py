"""Records as stored: msgpack of `[format, body]`. A large body is compressed, and so is bytes."""

import zlib
from typing import Any, TypeVar

import msgpack
import msgspec

from ring.errors import FormatTooNew

T = TypeVar("T")

FIRST_FORMAT = 1
FORMAT = 2
"""The format that this release writes. It reads every earlier one. To raise it, see docs/internals/controllers.md."""

DECODE_ERRORS = (ValueError, TypeError, RecursionError, zlib.error)
"""What decoding a damaged record raises."""

_COMPRESS_ABOVE = 4096
_PACKER = msgpack.Packer()  # `packb` makes one, with a large buffer, for every call.


def pack(plain: object) -> bytes:
    packed: bytes = _PACKER.pack(plain)
    return packed


def to_plain(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,))


def from_plain(plain: object, kind: type[T]) -> T:
    return msgspec.convert(plain, kind, builtin_types=(bytes,))


def encode(record: object, *, compress: bool = True) -> bytes:
    body = to_plain(record)
    data = pack((FORMAT, body))
    if compress and len(data) > _COMPRESS_ABOVE:
        data = msgpack.packb((FORMAT, zlib.compress(msgpack.packb(body), 1)))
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
