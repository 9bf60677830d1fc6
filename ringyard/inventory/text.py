"""Turn a file into text, whichever editor or system saved it."""

import codecs
import gzip
import io
import sys
import zlib
from pathlib import Path

from scheduler.errors import Invalid, TooLarge
from scheduler.names import shown

STANDARD_INPUT = Path("-")
FILE_BYTES = 256 * 2**20

ZIP_MARK = b"PK\x03\x04"
OLD_OFFICE_MARK = b"\xd0\xcf\x11\xe0"
WINDOWS_1252 = "cp1252"

_GZIP_MARK = b"\x1f\x8b"
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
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
    for tried in [encoding] if encoding else _likely_encodings(data):
        try:
            text = data.decode(tried)
        except LookupError:
            raise Invalid(f"{shown(tried)} is not an encoding, such as utf-8, cp1250 or shift_jis") from None
        except UnicodeError as error:
            line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
            continue
        if "\0" in text:
            raise Invalid(f"{source}: is not a text file")
        # Files joined end to end leave byte-order marks in the middle too.
        text = text.replace("\ufeff", "").removesuffix(_DOS_END_OF_FILE)
        return text.replace("\r\n", "\n").replace("\r", "\n"), tried
    expected = encoding or "UTF-8, UTF-16 or Windows-1252, or mixes them"
    raise Invalid(f"{source}, line {line}: is not text in {expected}; save it as UTF-8{remedy}")


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return [encoding]
    # Without a mark, UTF-16 shows by the zero half of each ASCII character.
    start = data[:512]
    if start[1::2].count(0) > len(start) // 4:
        return ["utf-16-le"]
    if start[0::2].count(0) > len(start) // 4:
        return ["utf-16-be"]
    # Reading a file that is partly UTF-8 as Windows-1252 would garble that part without a word.
    return ["utf-8", WINDOWS_1252] if data.decode("utf-8", "ignore").isascii() else ["utf-8"]
