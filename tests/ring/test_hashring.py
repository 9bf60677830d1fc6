import msgpack
import pytest

from ring import codec
from ring.errors import FormatTooNew
from ring.hashring import Ring, RingMember, RingRecord, successor

NAMES = [f"host-{number}" for number in range(3000)]


def members(*names, **fields):
    return [RingMember(name, "", f"seat-{name}", **fields) for name in names]


def owners(*names):
    ring = Ring(1, successor(RingRecord(), members(*names)))
    return {name: ring.owner(name) for name in NAMES}


def test_a_new_member_takes_only_its_own_share():
    before, after = owners("a", "b", "c"), owners("a", "b", "c", "d")
    moved = [name for name in NAMES if before[name] != after[name]]
    assert {after[name] for name in moved} == {"d"}
    assert 0.2 < len(moved) / len(NAMES) < 0.3


def test_the_coordinator_keeps_its_role_until_it_leaves():
    record = successor(RingRecord(), members("m"))
    record = successor(record, members("a", "m", "z"))
    assert record.coordinator == "m"
    assert successor(record, members("0", "a", "z")).coordinator == "a"


def test_the_format_rises_only_when_all_can_read_it_and_never_falls():
    record = RingRecord(format=1)
    assert successor(record, members("a", newest_format=2) + members("b", newest_format=1)).format == 1
    record = successor(record, members("a", "b", newest_format=2))
    assert record.format == 2
    assert successor(record, members("c", newest_format=1)).format == 2


def test_a_record_from_a_later_release_is_refused_by_name():
    with pytest.raises(FormatTooNew, match=f"format {codec.FORMAT + 1}"):
        codec.decode(msgpack.packb((codec.FORMAT + 1, {})), RingRecord)


def test_a_large_record_is_compressed_and_reads_back():
    record = successor(RingRecord(), members(*NAMES))
    assert len(codec.encode(record)) < len(codec.encode(record, compress=False)) / 3
    assert codec.decode(codec.encode(record), RingRecord) == record
