"""Split slurm.conf, or what `scontrol show nodes` prints, into records of settings."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from ringyard.inventory.text import read_text
from scheduler.errors import Invalid, TooLarge
from scheduler.names import shown

NODE, PARTITION, NODE_SET, DOWN = "nodename", "partitionname", "nodeset", "downnodes"
NOTHING = ("(null)", "N/A")

_INCLUDES = 100
_STARTS_NODE = re.compile(r"^[ \t]*NodeName[ \t]*=", re.IGNORECASE | re.MULTILINE)
_FIRST_KEY = re.compile(r"(\w+)\s*\+?=")
_SETTING = re.compile(r'\s*(\w+)\s*=(?:\s*"([^"]*)"|\s*(?!\w+\s*=)([^\s"]+)|)(?=\s|$)')
_INCLUDE = re.compile(r'include\s+"?([^"]+)"?', re.IGNORECASE)
_COMMENT = re.compile(r"(?<!\\)#.*")
_REPORTED = re.compile(r"(?<!\S)(\w+)=(\S*)")
_FREE_TEXT = re.compile(r"\s(?:Reason|Comment|Extra)=")


@dataclass(frozen=True)
class Record:
    place: str
    settings: dict[str, str]
    """By key in lower case. The first says what the record is."""

    @property
    def kind(self) -> str:
        return next(iter(self.settings))


def has_node_lines(text: str) -> bool:
    return bool(_STARTS_NODE.search(text))


def records_in(text: str, source: str, folder: Path) -> Iterator[Record]:
    return _reported(text, source) if re.search(r"\sCPUTot=", text) else _configured(text, source, folder, count(1))


def _reported(text: str, source: str) -> Iterator[Record]:
    starts, line, counted = [match.start() for match in _STARTS_NODE.finditer(text)], 1, 0
    for start, end in zip(starts, [*starts[1:], len(text)], strict=False):
        line, counted = line + text.count("\n", counted, start), start
        settings: dict[str, str] = {}
        for key, value in _REPORTED.findall(_FREE_TEXT.split(text[start:end])[0]):
            settings.setdefault(key.lower(), "" if value in NOTHING else value)
        if not {NODE, "cputot", "realmemory", "state"} <= settings.keys():
            raise Invalid(f"{source}, line {line}: the node lacks CPUTot, RealMemory or State; is the file cut short?")
        yield Record(f"{source}, line {line}", settings)


def _configured(text: str, source: str, folder: Path, includes: Iterator[int]) -> Iterator[Record]:
    for number, line in _whole_lines(text):
        place, first = f"{source}, line {number}", _FIRST_KEY.match(line)
        if included := _INCLUDE.fullmatch(line):
            if next(includes) > _INCLUDES:
                raise TooLarge(f"{place}: is past the limit of {_INCLUDES} included files; does one include itself?")
            path = _find(included[1], folder, place)
            yield from _configured(read_text(path), str(path), folder, includes)
        elif not first:
            raise Invalid(f"{place}: {shown(line)} is not Key=Value; if it is a remark, start the line with #")
        elif first[1].lower() in (NODE, PARTITION, NODE_SET, DOWN):
            yield Record(place, _settings(line, place))
        elif first[1].lower() in ("cpus", "realmemory", "gres", "feature", "features", "sockets", "tmpdisk", "state"):
            raise Invalid(f"{place}: {shown(line)} belongs to no node; end the line before it with a backslash")


def _find(name: str, folder: Path, place: str) -> Path:
    """A configuration that was copied from its cluster has its parts beside it, not where it says."""
    for path in (folder / name, folder / Path(name).name):
        try:
            if path.is_file():
                return path
        except OSError:
            continue
    raise Invalid(f"{place}: the included file {shown(name)} is missing; copy it beside this one, or drop the line")


def _whole_lines(text: str) -> Iterator[tuple[int, str]]:
    parts: list[str] = []
    for number, written in enumerate([*text.split("\n"), ""], start=1):
        line = _COMMENT.sub("", written).replace("\\#", "#").rstrip()
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            if whole := "".join(parts).strip():
                yield number - len(parts) + 1, whole
            parts = []


def _settings(line: str, place: str) -> dict[str, str]:
    settings, position = dict[str, str](), 0
    while position < len(line):
        if not (match := _SETTING.match(line, position)):
            raise Invalid(f"{place}: {shown(line[position:].strip())} is not Key=Value")
        if (key := match[1].lower()) in settings:
            raise Invalid(f"{place}: {match[1]} is given twice")
        settings[key], position = match[2] or match[3] or "", match.end()
    return settings
