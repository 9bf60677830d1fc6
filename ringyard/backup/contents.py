"""What a backup holds: each kind of record in the order of its names, the identity and the reservation."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, Any

import msgpack
import msgspec

from coordinator.backup.documents import check_document
from coordinator.backup.kinds import GROUPS, HOSTS, KINDS, POOLS, SAVED, USAGE, Kind, name_at, subject
from coordinator.backup.messages import STORED_BYTES
from coordinator.backup.ranges import LARGEST, LAST_SECOND, check_ranges
from coordinator.backup.recount import Recount
from coordinator.backup.snapshot import Snapshot
from ring import codec
from ringyard.backup.documents import CHECKS
from ringyard.backup.framing import Damaged, Header, read_frames, read_header, write_frames
from scheduler.config import ConfigItem
from scheduler.errors import Invalid
from scheduler.hosts import HostRecord
from scheduler.names import shown
from scheduler.records import RULES, Identity, Reservation, request_path, usage_path
from scheduler.requests import PENDING, RequestRecord
from scheduler.shared import Pool

Advance = Callable[[int], None]

_RECORDS_PER_ADVANCE = 1_000
_FRAME = msgspec.msgpack.Decoder(tuple[str, msgspec.Raw])
_RESERVATION = Kind("reservation", RULES, Reservation, lambda _: RULES, (), lambda _: "of the queue")
_IDENTITY = Kind("identity", RULES, Identity, lambda _: RULES, (), lambda _: "of the ledger")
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

    def _restored(self, kind: Kind[Any]) -> Iterator[tuple[str, object]]:
        if kind is USAGE:
            for _, name, host in _records(self.file, self.header, HOSTS):
                yield name_at(usage_path(host.key)), self.recount.usage(name, host.revision)
        elif kind is GROUPS:
            yield from ((key, self.recount.group(key)) for key in sorted(self.recount.groups))
        else:
            for _, name, record in _records(self.file, self.header, kind):
                yield name, Pool(record.spec, self.recount.used(name)) if kind is POOLS else record


def write_backup(file: IO[bytes], snapshot: Snapshot, taken_at: int, advance: Advance = lambda _: None) -> None:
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
        if (reservation := snapshot.rules.reservation) and _waits(snapshot, reservation.key):
            yield codec.pack((_RESERVATION.noun, codec.to_plain(reservation)))

    write_frames(file, snapshot.format, taken_at, frames())


def _waits(snapshot: Snapshot, key: str) -> bool:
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


def _records(file: IO[bytes], header: Header, only: Kind[Any] | None = None) -> Iterator[tuple[Kind[Any], str, Any]]:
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
