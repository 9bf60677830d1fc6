"""Each target takes any bytes, and raises only if a parser has a fault. The tests run them too, without atheris."""

import contextlib
import io
import json
import tarfile
from collections.abc import Callable
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import NamedTuple

from fuzz import files
from fuzz.refusals import or_none
from ring import codec
from ring.errors import rebuild_fault
from ring.link import BadFrame, MessageKind, pack_frame, unpack_failure, unpack_frame
from ringyard.backup import file_format
from ringyard.backup.file_format import read_backup
from ringyard.server.access.tokens import parse_tokens, tokens_text
from ringyard.server.request_parser import parse_request
from scheduler.model import limits
from scheduler.model.amounts import parse_amount, parse_duration, parse_ratio, to_text, units_per_whole
from scheduler.model.hosts import Host, HostRecord, HostSpec, Usage
from scheduler.model.selectors import leaves, parse_selector, selector_form
from scheduler.placement.table import HostTable

_STORED_BACKUP = Path(__file__).parents[1] / "tests/formats/1/backup.tar.xz"
_BETWEEN_RECORDS = b"\xc1\xc1\xc1"  # msgpack gives this byte no meaning.


class Target(NamedTuple):
    check: Callable[[bytes], None]
    seeds: Callable[[], list[bytes]]


def _as_values(data: bytes) -> list[object]:
    """The bytes as text, and as each kind of number that JSON or YAML may give."""
    text = data.decode(errors="surrogateescape")
    values: list[object] = [text]
    for kind in (int, float, Decimal):
        with contextlib.suppress(ValueError, InvalidOperation):
            values.append(kind(text))
    return values


def amounts(data: bytes) -> None:
    for value in _as_values(data):
        or_none(parse_ratio, value, "field")
        for resource in ("cpu", "memory", "gpu"):
            if (units := or_none(parse_amount, resource, value, "field")) is not None:
                assert isinstance(units, int) and 0 <= units <= limits.AMOUNT * units_per_whole(resource)
                assert parse_amount(resource, to_text(resource, units), "field") == units


def durations(data: bytes) -> None:
    for value in _as_values(data):
        if (seconds := or_none(parse_duration, value, "field")) is not None:
            assert isinstance(seconds, float) and seconds >= 0 and parse_duration(seconds, "field") == seconds


_SELECTORS = [
    b"zone in (a,b), !spot, n>3, t!=x, k notin (,a)",
    b"zone|a|b",
    b"resource:memory>=64Gi, (v=AMD or (ghz<=2.5, resource:cpu in (7,8)) or !or) or or= or or",
    b"ringyard/platform, (host=h1 or ringyard/taints='a b') or link>10Gb/s",
]


def selectors(data: bytes) -> None:
    text = data.decode(errors="surrogateescape")
    key, *values = text.split("|")
    for where in (text, {key: values}):
        if or_none(parse_selector, where, "field"):
            selector = parse_selector(where, "field")
            assert parse_selector(selector_form(selector), "field") == selector
            table = HostTable()
            for labels in ({}, *({term.key: value for term in leaves(selector)} for value in ("7", "2.5Gi", text))):
                spec = HostSpec(f"h{len(table.hosts)}", {"cpu": 7000, "memory": 2**36}, labels=labels)
                table.put(Host(HostRecord(spec, 0), Usage(), 0))
            taking = table.labels.taking(selector)
            assert all(taking[table.row_of[name]] == host.spec.takes(selector) for name, host in table.hosts.items())


def frames(data: bytes) -> None:
    try:
        messages = unpack_frame(data)
        failures = [(each.name, *unpack_failure(each)) for each in messages if each.kind == MessageKind.FAILURE]
    except BadFrame:
        return
    assert unpack_frame(pack_frame(messages)) == messages
    for failure in failures:
        assert isinstance(rebuild_fault(*failure).detail, str)


def requests(data: bytes) -> None:
    if spec := or_none(parse_request, data, lambda: "made-up"):
        assert codec.decode(codec.encode(spec), type(spec)) == spec


def tokens(data: bytes) -> None:
    if or_none(parse_tokens, data):
        assert parse_tokens(tokens_text(entries := parse_tokens(data))) == entries


def backup_files(data: bytes) -> None:
    _read_whole(io.BytesIO(data))
    _read_whole(io.BytesIO(file_format.sealed(data)))


def backup_records(data: bytes) -> None:
    file_format.write_frames(file := io.BytesIO(), codec.FIRST_FORMAT, 0, data.split(_BETWEEN_RECORDS))
    _read_whole(file)


def _read_whole(file: io.BytesIO) -> None:
    """A backup that is accepted must also give every record that it counted."""
    if or_none(read_backup, file):
        backup = read_backup(file)
        assert len(list(backup.stored())) == sum(backup.counts.values())


def _stored_backup() -> bytes:
    with tarfile.open(_STORED_BACKUP) as archive:
        files = (archive.extractfile(member) for member in archive)
        return next(data for file in files if file and (data := file.read()).startswith(file_format.MAGIC))


def _backup_records() -> list[bytes]:
    file = io.BytesIO(_stored_backup())
    records = [
        record for record in file_format.read_frames(file, file_format.read_header(file)[0]) if len(record) < 2000
    ]
    return [_BETWEEN_RECORDS.join(records), *records]


def _frames() -> list[bytes]:
    failure = (MessageKind.FAILURE, 1, "NoRoom", ("full", {"reasons": {"where": 1}}))
    return [pack_frame([(MessageKind.CALL, 1, "place", [7, b"x", None]), failure])]


_REQUEST = {
    "id": "shop",
    "members": [{"name": "db", "count": 2, "resources": {"cpu": 0.5}, "shared": {"ip": 1}, "where": "a in (b)"}],
    "constraints": [{"type": "apart", "by": "rack", "members": ["db"], "group": "g"}],
    "annotations": {"a": [1.50, 2e30, {"b": None}]},
}
_TOKENS = {"tokens": [{"name": "ci", "role": "submitter", "tenant": "shop", "sha256": "a" * 64}]}

TARGETS = {
    "amounts": Target(amounts, lambda: [b"2", b"0.05", b"500m", b"4 GiB", b"1e3", b"9007199254740992", b"NaN"]),
    "durations": Target(durations, lambda: [b"90", b"200ms", b"1.5 h", b"36500d", b"1e400", b"sNaN"]),
    "selectors": Target(selectors, lambda: _SELECTORS.copy()),
    "frames": Target(frames, _frames),
    "requests": Target(requests, lambda: [json.dumps(_REQUEST).encode(), b'{"resources": {"gpu": "250m"}}']),
    "tokens": Target(tokens, lambda: [json.dumps(_TOKENS).encode()]),
    "backup-files": Target(backup_files, lambda: [_stored_backup()[:-32]]),
    "backup-records": Target(backup_records, _backup_records),
    "tables": Target(files.tables, files.table_seeds),
    "workbooks": Target(files.workbooks, files.sheet_seeds),
    "documents": Target(files.documents, files.document_seeds),
    "slurm": Target(files.slurm, files.slurm_seeds),
    "exports": Target(files.exports, files.export_seeds),
}
