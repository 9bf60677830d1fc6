"""What a user says about files, where they could be read in more than one way."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path

from ringyard.inventory.text import format_suffix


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
