"""The backup file: its bytes, its contents, and how it is written and read.

The file is a header, one zlib stream of records, and the SHA-256 of both (see docs/internals/controllers.md).
It is replaced whole or not at all, and read from a copy that nothing can change meanwhile.

Every format keeps the magic, the format number after it, and the checksum at the end, so that any release can tell a
newer file from a damaged one.
"""

import contextlib
import hashlib
import io
import os
import struct
import tempfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import msgpack
import msgspec

from coordinator.backup.kinds import GROUPS, HOSTS, KINDS, POOLS, SAVED, USAGE, RecordKind, name_at, subject
from coordinator.backup.ledger_copy import LedgerCopy
from coordinator.backup.messages import STORED_BYTES
from coordinator.backup.recount import Recount
from coordinator.backup.validation import LARGEST, LAST_SECOND, check_document, check_ranges
from ring import codec
from ringyard.backup.documents import CHECKS
from scheduler.model.config import ConfigItem
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import HostRecord
from scheduler.model.names import shown
from scheduler.model.pools import Pool
from scheduler.model.records import RULES, Identity, Reservation, request_path, usage_path
from scheduler.model.requests import PENDING, RequestRecord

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


Advance = Callable[[int], None]

_RECORDS_PER_ADVANCE = 1_000
_FRAME = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])
_RESERVATION = RecordKind("reservation", RULES, Reservation, lambda _: RULES, (), lambda _: "of the queue")
_IDENTITY = RecordKind("identity", RULES, Identity, lambda _: RULES, (), lambda _: "of the ledger")
_DECODERS = {kind.noun: (kind, msgspec.msgpack.Decoder(kind.record)) for kind in (*SAVED, _IDENTITY, _RESERVATION)}


@dataclass(frozen=True)
class Backup:
    """A file that has been read whole, and found sound."""

    file: IO[bytes]
    header: Header
    checksum: str
    counts: dict[str, int]
    """Of the records that a restore writes, by noun."""
    documents: Counter[str]
    """How many of those are config documents of each kind."""
    recount: Recount
    reservation: Reservation | None
    identity: Identity | None

    def stored(self) -> Iterator[tuple[str, str, bytes]]:
        """Every record that a restore writes, as its noun, name and data, and in the same order every time."""
        for kind in KINDS:
            for name, record in self._restored(kind):
                yield kind.noun, name, codec.encode(record, compress=kind is not USAGE)

    def _restored(self, kind: RecordKind[Any]) -> Iterator[tuple[str, object]]:
        if kind is USAGE:
            for _, name, host in _records(self.file, self.header, HOSTS):
                yield name_at(usage_path(host.key)), self.recount.usage(name, host.revision)
        elif kind is GROUPS:
            yield from ((key, self.recount.group(key)) for key in sorted(self.recount.groups))
        else:
            for _, name, record in _records(self.file, self.header, kind):
                yield name, Pool(record.spec, self.recount.used(name)) if kind is POOLS else record


def write_backup(file: IO[bytes], snapshot: LedgerCopy, taken_at: int, advance: Advance = lambda _: None) -> None:
    """Bodies are copied as the cluster wrote them, so the file has the cluster's format, whatever this release's is."""

    def frames() -> Iterator[bytes]:
        for kind in SAVED:
            for number, (path, data) in enumerate(snapshot.records(kind), start=1):
                try:
                    yield msgpack.packb((kind.noun, codec.unpack(data)))
                except codec.DECODE_ERRORS:
                    raise Damaged(f"the {kind.noun} {name_at(path)} cannot be read") from None
                if number % _RECORDS_PER_ADVANCE == 0:
                    advance(_RECORDS_PER_ADVANCE)
        if identity := snapshot.rules.identity:
            saved = msgspec.structs.replace(identity, saved_at=snapshot.began_at)
            yield codec.pack((_IDENTITY.noun, codec.to_plain(saved)))
        if kept := [each for each in snapshot.rules.reservations if _waits(snapshot, each.key)]:
            reservation = msgspec.structs.replace(kept[0], later=tuple(kept[1:]))
            yield codec.pack((_RESERVATION.noun, codec.to_plain(reservation)))

    write_frames(file, snapshot.format, taken_at, frames())


def _waits(snapshot: LedgerCopy, key: str) -> bool:
    """A reservation outlasts its waiter for a moment."""
    data = snapshot.get(request_path(key))
    try:
        return data is not None and codec.decode(data, RequestRecord).state == PENDING
    except codec.DECODE_ERRORS:
        return False


def read_backup(file: IO[bytes], advance: Advance = lambda _: None) -> Backup:
    """Check all of a seekable file, and touch nothing else. Any content that is refused raises Invalid or TooLarge."""
    header, checksum = read_header(file)
    if header.taken_at > LAST_SECOND:
        raise Damaged("its time is no date")
    recount, counts, documents, reservation = Recount(), Counter[str](), Counter[str](), None
    drawn_on: set[tuple[str, str]] = set()
    keys: set[int] = set()
    identity = None
    for number, (kind, name, record) in enumerate(_records(file, header), start=1):
        counts[kind.noun] += 1
        try:
            check_ranges(record)
            if isinstance(record, ConfigItem):
                check_document(record, CHECKS)
                documents[record.kind] += 1
        except Invalid as error:
            noun, name = subject(kind, name)
            raise Damaged(f"the {noun if noun in CHECKS else kind.noun} {shown(name)}: {error.detail}") from None
        if not isinstance(record, RequestRecord):
            drawn_on.add((kind.noun, name))
        elif faults := recount.add(record):
            raise Damaged(f"the request {name}: {faults[0]}")
        if isinstance(record, HostRecord):
            keys.add(record.key)
        elif isinstance(record, Reservation):
            reservation = record
        elif isinstance(record, Identity):
            identity = record
        if number % _RECORDS_PER_ADVANCE == 0:
            advance(_RECORDS_PER_ADVANCE)
    if len(keys) != counts[HOSTS.noun]:
        raise Damaged("two hosts share a usage record")
    _check_recount(recount, drawn_on)
    counts[USAGE.noun], counts[GROUPS.noun] = len(keys), len(recount.groups)
    written = {kind.noun: counts[kind.noun] for kind in KINDS}
    return Backup(file, header, checksum, written, documents, recount, reservation, identity)


def _check_recount(recount: Recount, present: set[tuple[str, str]]) -> None:
    for (noun, name), request in recount.users.items():
        if noun == GROUPS.noun:
            _check_size(noun, name, recount.group(name))
        elif (noun, name) not in present:
            raise Damaged(f"the request {request} draws on the {noun} {shown(name)}, which is missing")
        elif max((recount.hosts if noun == HOSTS.noun else recount.pools)[name].values()) > LARGEST:
            raise Damaged(f"the requests take more of the {noun} {name} than any can have")


def _check_size(noun: str, name: str, record: object) -> None:
    if (size := len(codec.encode(record))) > STORED_BYTES:
        raise Damaged(f"the {noun} {shown(name)} takes {size} bytes in a store; the limit is {STORED_BYTES}")


def _records(
    file: IO[bytes], header: Header, only: RecordKind[Any] | None = None
) -> Iterator[tuple[RecordKind[Any], str, Any]]:
    last: dict[str, str] = {}
    for number, frame in enumerate(read_frames(file, header), start=1):
        try:
            noun, body = _FRAME.decode(frame)
            if noun not in _DECODERS:
                raise Damaged(f"record {number} is a {shown(noun)}, which format {header.format} does not have")
            kind, decoder = _DECODERS[noun]
            if only not in (None, kind):
                continue
            record = decoder.decode(body)
        except codec.DECODE_ERRORS as error:
            raise Damaged(f"record {number} cannot be read: {shown(str(error))}") from None
        assert kind.name_of
        name = kind.name_of(record)
        if name <= last.get(noun, ""):
            raise Damaged(f"the {noun} {shown(name)} is out of order, or there twice")
        if len(frame) > STORED_BYTES // 2:
            _check_size(noun, name, record)
        last[noun] = name
        yield kind, name, record


_COPY_BYTES = 2**20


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
            block = original.read(_COPY_BYTES)
        yield copy
