"""Files as text, and the user's hints on how to read them."""

import gzip
import io
import sys
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import shown

STANDARD_INPUT = Path("-")
FILE_BYTES = 256 * 2**20

ZIP_MARK = b"PK\x03\x04"
OLD_OFFICE_MARK = b"\xd0\xcf\x11\xe0"
WINDOWS_1252 = "Windows-1252"

_GZIP_MARK = b"\x1f\x8b"
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", WINDOWS_1252)
_DOS_END_OF_FILE = "\x1a"


def source_name(path: Path) -> str:
    return "standard input" if path == STANDARD_INPUT else str(path)


def format_suffix(path: Path) -> str:
    """The suffix that names the format: ".csv" for both hosts.CSV and hosts.csv.gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_text(path: Path) -> str:
    """The file's text, unpacked if it is gzipped, with every line ended by a line feed alone."""
    return to_text(read_bytes(path), source_name(path))[0]


def read_bytes(path: Path) -> bytes:
    source = source_name(path)
    try:
        with sys.stdin.buffer if path == STANDARD_INPUT else path.open("rb") as file:
            data = file.read(FILE_BYTES + 1)
        if data.startswith(_GZIP_MARK):
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(FILE_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise Invalid(f"{source}: cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > FILE_BYTES:
        raise TooLarge(f"{source}: holds more than the limit of {FILE_BYTES // 2**20} MiB; split it")
    return data


def to_text(data: bytes, source: str, encoding: str | None = None, remedy: str = "") -> tuple[str, str]:
    """Also gives the encoding that was used. `remedy` ends the message if there is none that fits."""
    if data.startswith((ZIP_MARK, OLD_OFFICE_MARK)):
        raise Invalid(f"{source}: is a spreadsheet or an archive, where text is expected")
    if not (encoding := encoding or encoding_of(data.removesuffix(_DOS_END_OF_FILE.encode()))):
        raise Invalid(f"{source}: is not a text file")
    try:
        text = data.decode(encoding)
    except LookupError:
        raise Invalid(f"{shown(encoding)} is not an encoding, such as utf-8, cp1250 or shift_jis") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise Invalid(f"{source}, line {line}: is not text in {encoding}; save it as UTF-8{remedy}") from None
    if "\0" in text:
        raise Invalid(f"{source}: is not a text file")
    # Files joined end to end leave byte-order marks in the middle too.
    text = text.replace("\ufeff", "").removesuffix(_DOS_END_OF_FILE)
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding


def encoding_of(data: bytes) -> str | None:
    """Which of the documented encodings the bytes are in. None if they are no text."""
    import chardet  # Here, so that commands that read no file start without it.

    found = chardet.detect(data, max_bytes=FILE_BYTES, include_encodings=_ENCODINGS, no_match_encoding="utf-8")
    return found["encoding"]


class FileFormat(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    XLSX = "xlsx"
    YAML = "yaml"
    JSON = "json"
    SLURM = "slurm"


class DecimalMark(StrEnum):
    POINT = "point"
    COMMA = "comma"


@dataclass(frozen=True)
class Hints:
    format: FileFormat | None = None
    encoding: str | None = None
    decimal: DecimalMark | None = None
    sheets: tuple[str, ...] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    """For a header in a file, the header to read it as."""
    on_row: Callable[[int], object] = lambda _rows: None


NO_HINTS = Hints()

_SUFFIXES = {f".{form}": form for form in FileFormat} | {".yml": FileFormat.YAML, ".conf": FileFormat.SLURM}


def format_by_suffix(path: Path) -> FileFormat | None:
    return _SUFFIXES.get(format_suffix(path))
