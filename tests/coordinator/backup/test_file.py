"""The backup file is refused unless it is whole and sound, and is replaced whole or not at all."""

import io
import os
import stat
import struct
import zlib
from random import Random

import msgpack
import pytest

from ringyard.backup import file_format
from ringyard.backup.file_format import MAGIC, read_frames, read_header, replacing, sealed, write_frames
from scheduler.model.errors import Invalid, TooLarge
from tests.coordinator.backup.ledgers import opened


def frames_of(content):
    return list(read_frames(file := io.BytesIO(content), read_header(file)[0]))


def framed(frames, format=1):
    write_frames(file := io.BytesIO(), format, 0, frames)
    return file.getvalue()


def with_stream(stream, declared):
    return sealed(MAGIC + struct.pack(">IQQ", 1, 0, declared) + stream)


def test_any_cut_or_changed_byte_is_refused(original):
    content = original.backup
    assert opened(content).counts == {
        "usage": 43,
        "host": 43,
        "request": 29,
        "group": 3,
        "pool": 2,
        "config": 7,
        "profile": 1,
        "past use": 3,
    }
    for at in range(len(content)):
        for broken in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], content + b"\n"):
            with pytest.raises(Invalid, match=r"damaged|not a Ringyard backup|empty"):
                opened(broken)


def test_a_newer_format_is_told_from_damage():
    with pytest.raises(Invalid, match="has format 99, but this release reads only up to"):
        opened(framed([b"anything"], format=99))


@pytest.mark.parametrize(
    ("stream", "declared", "error", "words"),
    [
        (zlib.compress(b""), file_format.EXPANDED_BYTES + 1, TooLarge, f"the limit is {file_format.EXPANDED_BYTES}"),
        (zlib.compress(bytes(2**22)), 100, Invalid, "expands past the 100 bytes"),
        (zlib.compress(b"\x7f\0\0\0"), 4, TooLarge, f"the limit is {file_format.RECORD_BYTES}"),
        (zlib.compress(b"\0\0\0\x09x"), 5, Invalid, "last record is cut short"),
        (zlib.compress(b""), 1, Invalid, "end early"),
        (zlib.compress(b"")[:-1], 0, Invalid, "end early"),
        (zlib.compress(b"") + b"x", 0, Invalid, "something follows"),
        (b"not zlib", 0, Invalid, "cannot be expanded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_stream_that_lies_about_its_size_is_refused(stream, declared, error, words):
    with pytest.raises(error, match=words):
        opened(with_stream(stream, declared))


def of(records, noun):
    return [body for kind, body in records if kind == noun]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda records: records.pop(0), "draws on the host 'faulty', which is missing"),
        (lambda records: records.remove(["pool", of(records, "pool")[0]]), "draws on the pool 'net', which is missing"),
        (lambda records: records.insert(0, records[0]), "the host 'faulty' is out of order, or there twice"),
        (lambda records: records.append(["quota", {}]), "is a 'quota', which format 1 does not have"),
        (lambda records: records[0][1].update(key=records[1][1]["key"]), "two hosts share"),
        (lambda records: records[0][1].pop("spec"), "record 1 cannot be read"),
        (lambda records: records[0][1]["spec"].update(name="a/../b"), "not a valid name"),
        (lambda records: records[0][1]["spec"]["resources"].update(gpu=10**12), "gpu: 1000000000 is not from 0 to 64"),
        (lambda records: records[0][1]["spec"].update(images=[Random(1).randbytes(2**20).hex()]), "bytes in a store"),
        (lambda records: of(records, "request")[0].update(submitted_at=float("nan")), "submitted_at: nan"),
        (lambda records: of(records, "request")[0]["spec"].update(annotations=b"{"), "not a JSON object"),
        (lambda records: of(records, "request")[1]["grants"].clear(), "has 0 instances of main, but should have 3"),
        (lambda records: of(records, "request")[-1]["spec"]["constraints"][0].update(by="x"), "another rule"),
        (lambda records: of(records, "request")[0].update(state="asleep"), "state: 'asleep' is not one of"),
        (lambda records: of(records, "config")[0].update(body=b"\x80"), "the policy 'ask': it must have one of"),
        (lambda records: of(records, "config")[3].update(kind="probf"), "there is no kind of document 'probf'"),
        (lambda records: records[-1][1].update(starts_at=float("nan")), "starts_at: nan"),
        (lambda records: records[-1][1]["later"][0].update(starts_at=-1.0), "starts_at: -1.0"),
        (lambda records: of(records, "past use")[0].update(at=float("nan")), "at: nan"),
        (lambda records: records.append(records[-1]), "the reservation .* there twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_matching_checksum_does_not_excuse_the_content(original, edit, words):
    records = [msgpack.unpackb(frame) for frame in frames_of(original.backup)]
    edit(records)
    with pytest.raises(Invalid, match=words):
        opened(framed(map(msgpack.packb, records)))


def test_changed_records_are_refused_or_can_be_restored(original):
    random, frames, accepted = Random(5), frames_of(original.backup), 0
    for _ in range(400):
        changed, at = list(frames), random.randrange(32, len(frames))
        frame = bytearray(changed[at])
        frame[random.randrange(len(frame))] = random.choice([0, 1, 0x7F, 0x90, 0xFF, random.randrange(256)])
        changed[at] = bytes(frame)
        try:
            backup = opened(framed(changed))
        except (Invalid, TooLarge):
            continue
        accepted += 1
        assert len(list(backup.stored())) == sum(backup.counts.values())
    assert 0 < accepted < 400


def test_a_file_is_synced_before_it_takes_its_place_and_is_private(tmp_path, monkeypatch):
    (target := tmp_path / "backup").write_bytes(b"old")
    (link := tmp_path / "latest").symlink_to(target)
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((stat.S_ISDIR(os.fstat(file)[0]), target.read_bytes())))
    with replacing(link) as file:
        file.write(b"new")
    assert synced == [(False, b"old"), (True, b"new")]
    assert (link.is_symlink(), stat.S_IMODE(target.stat().st_mode)) == (True, 0o600)


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path):
    (target := tmp_path / "backup").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), replacing(target) as file:
        file.write(b"half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("backup", b"old")]
