"""Send a checked backup to a cluster, from wherever an earlier try stopped."""

import itertools
from collections.abc import Iterable, Iterator

from coordinator.backup.messages import RECORDS_PER_PART, Begin, Part, Target
from ring import codec
from ring.errors import Fault
from ringyard.backup.contents import Advance, Backup

_BYTES_PER_PART = 2 * 2**20

_Record = tuple[str, str, bytes]


async def restore(backup: Backup, target: Target, advance: Advance = lambda _: None) -> None:
    reservation = codec.encode(backup.reservation) if backup.reservation else b""
    identity = codec.encode(backup.identity) if backup.identity else b""
    progress = await target.begin(Begin(backup.checksum, backup.header.format, sum(backup.counts.values())))
    first = progress.records
    advance(first)
    for records in _parts(itertools.islice(backup.stored(), first, None)):
        progress = await target.write(Part(backup.checksum, first, records, reservation, identity))
        advance(len(records))
        if progress.ended:
            return
        first += len(records)
    raise Fault("the cluster took every record, but did not end the restore")


async def abandon(target: Target, advance: Advance = lambda _: None) -> int:
    """Returns how many records were removed."""
    removed = 0
    while True:
        progress = await target.abandon()
        removed += progress.records
        advance(progress.records)
        if progress.ended:
            return removed


def _parts(records: Iterable[_Record]) -> Iterator[list[_Record]]:
    """At least one, as it takes a part to end a restore."""
    part: list[_Record] = []
    size = 0
    for record in records:
        if len(part) == RECORDS_PER_PART or size >= _BYTES_PER_PART:
            yield part
            part, size = [], 0
        part.append(record)
        size += len(record[1]) + len(record[2])
    yield part
