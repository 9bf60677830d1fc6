"""The backup file's bytes: a header, one zlib stream of records, and the SHA-256 of both. docs/backup.md has the table.

Every format keeps the magic, the format number after it, and the checksum at the end, so that any release can tell a
newer file from a damaged one.
"""

import hashlib
import io
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

from ring import codec
from scheduler.errors import Invalid, TooLarge

MAGIC = b"RINGYARD-BACKUP\n"
EXPANDED_BYTES = 8 * 2**30
RECORD_BYTES = 32 * 2**20

_HEADER = struct.Struct(f">{len(MAGIC)}sIQQ")
_LENGTH = struct.Struct(">I")
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_BLOCK_BYTES = 2**16


class Damaged(Invalid):
    def __init__(self, cause: str) -> None:
        super().__init__(f"the backup is damaged: {cause}")


class Header(NamedTuple):
    format: int
    taken_at: int
    """In seconds since 1970."""
    expanded: int
    """The length of the records' stream before compression."""


def write_frames(file: IO[bytes], format: int, taken_at: int, records: Iterable[bytes]) -> None:
    """`file` is empty, and open for reading too."""
    file.write(bytes(_HEADER.size))
    packer, expanded = zlib.compressobj(), 0
    for record in records:
        file.write(packer.compress(_LENGTH.pack(len(record)) + record))
        expanded += _LENGTH.size + len(record)
    file.write(packer.flush())
    end = file.tell()
    file.seek(0)
    file.write(_HEADER.pack(MAGIC, format, taken_at, expanded))
    checksum = _checksum(file, end)
    file.seek(end)
    file.write(checksum)


def check_magic(start: bytes) -> None:
    if not start.startswith(MAGIC):
        raise Invalid("this is not a Ringyard backup" if start else "the file is empty")


def read_header(file: IO[bytes]) -> tuple[Header, str]:
    """The header and the checksum, of a file that matches that checksum and is within this release's reach."""
    end = file.seek(0, io.SEEK_END) - _CHECKSUM_BYTES
    file.seek(0)
    start = file.read(_HEADER.size)
    check_magic(start)
    if end < _HEADER.size:
        raise Damaged("it is cut short")
    checksum = _checksum(file, end)
    if checksum != file.read():
        raise Damaged("it does not match its checksum, so it was cut short or changed")
    header = Header(*_HEADER.unpack(start)[1:])
    if header.format > codec.FORMAT:
        raise Invalid(
            f"the backup has format {header.format}, but this release reads only up to {codec.FORMAT}; "
            f"install a release that reads format {header.format}"
        )
    if header.format < codec.FIRST_FORMAT:
        raise Damaged(f"there is no format {header.format}")
    if header.expanded > EXPANDED_BYTES:
        raise TooLarge(f"the backup expands to {header.expanded} bytes; the limit is {EXPANDED_BYTES}")
    return header, checksum.hex()


def read_frames(file: IO[bytes], header: Header) -> Iterator[bytes]:
    """Each record. No more than one of them and one block is ever held expanded."""
    pending = bytearray()
    for block in _expanded(file, header.expanded):
        pending += block
        start = 0
        while len(pending) - start >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(pending, start)
            if length > RECORD_BYTES:
                raise TooLarge(f"a record of the backup expands to {length} bytes; the limit is {RECORD_BYTES}")
            end = start + _LENGTH.size + length
            if end > len(pending):
                break
            yield bytes(pending[end - length : end])
            start = end
        del pending[:start]
    if pending:
        raise Damaged("its last record is cut short")


def sealed(content: bytes) -> bytes:
    """With a checksum that matches, so that a test or a fuzzer reaches what lies behind it."""
    return content + hashlib.sha256(content).digest()


def _expanded(file: IO[bytes], declared: int) -> Iterator[bytes]:
    unpacker, left = zlib.decompressobj(), declared
    for packed in _blocks(file, _HEADER.size, file.seek(0, io.SEEK_END) - _CHECKSUM_BYTES):
        try:
            while block := unpacker.decompress(packed, _BLOCK_BYTES):
                if (left := left - len(block)) < 0:
                    raise Damaged(f"it expands past the {declared} bytes that its header declares")
                yield block
                packed = unpacker.unconsumed_tail
        except zlib.error as error:
            raise Damaged(f"it cannot be expanded: {error}") from None
        if unpacker.unused_data:
            raise Damaged("something follows its records")
    if left or not unpacker.eof:
        raise Damaged("its records end early")


def _checksum(file: IO[bytes], end: int) -> bytes:
    digest = hashlib.sha256()
    for block in _blocks(file, 0, end):
        digest.update(block)
    return digest.digest()


def _blocks(file: IO[bytes], start: int, end: int) -> Iterator[bytes]:
    file.seek(start)
    for offset in range(start, end, _BLOCK_BYTES):
        yield file.read(min(_BLOCK_BYTES, end - offset))
