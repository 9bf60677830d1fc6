"""The syntax of systemd's unit files: sections, quoted words, specifiers, time spans and sizes."""

import math
import re
from collections.abc import Mapping
from decimal import Decimal

from scheduler.model.errors import Invalid
from scheduler.model.names import shown

Section = dict[str, list[str]]
"""Every value that each setting was given, in order."""

_HEADER = re.compile(r"\[([^\[\]]+)\]")
_WORD = re.compile(r"""\s*+((?:[^\s"'\\]|\\.|"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')++)""", re.DOTALL)
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|((?:[^"'\\]|\\.)++)""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U(000[0-9a-fA-F]{5})|([0-3][0-7]{2})|(.))", re.DOTALL)
_ESCAPED = dict(zip("abfnrtvs\\\"';", "\a\b\f\n\r\t\v \\\"';", strict=True))
_SPAN = re.compile(r"\s*+([0-9]++(?:\.[0-9]++)?)\s*+([a-z]*+)\s*+")
_SECONDS = {
    name: seconds
    for names, seconds in (
        (("us", "usec"), 1e-6),
        (("ms", "msec"), 1e-3),
        (("", "s", "sec", "second", "seconds"), 1),
        (("m", "min", "minute", "minutes"), 60),
        (("h", "hr", "hour", "hours"), 3600),
        (("d", "day", "days"), 86_400),
        (("w", "week", "weeks"), 604_800),
    )
    for name in names
}
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([KMGTP]?)B?")
_TRUE, FALSE = ("1", "yes", "y", "true", "t", "on"), ("0", "no", "n", "false", "f", "off")


def parse_sections(text: str, source: str) -> dict[str, Section]:
    sections: dict[str, Section] = {}
    current: Section | None = None
    for number, line in _whole_lines(text):
        key, equals, value = line.partition("=")
        if header := _HEADER.fullmatch(line):
            current = sections.setdefault(header[1].strip(), {})
        elif not equals or not key.strip() or line.startswith("["):
            raise Invalid(f"{source}, line {number}: {shown(line)} is neither [Section] nor Setting=value")
        elif current is None:
            raise Invalid(f"{source}, line {number}: {shown(line)} stands before the first [Section]")
        else:
            current.setdefault(key.strip(), []).append(value.strip())
    return sections


def _whole_lines(text: str) -> list[tuple[int, str]]:
    """Without comments, and with each line that ends in a backslash joined to the next."""
    lines: list[tuple[int, list[str]]] = []
    continued = False
    for number, line in enumerate(map(str.strip, text.split("\n")), start=1):
        if line.startswith(("#", ";")):
            continue
        if not continued:
            lines.append((number, []))
        continued = (len(line) - len(line.rstrip("\\"))) % 2 == 1
        lines[-1][1].append(line[:-1] if continued else line)
    return [(number, line) for number, parts in lines if (line := " ".join(parts).strip())]


def listed(section: Section, key: str) -> list[str]:
    """A setting that may repeat. An empty value takes back those before it."""
    values: list[str] = []
    for value in section.get(key, ()):
        values.append(value) if value else values.clear()
    return values


def last(section: Section, key: str) -> str:
    return (section.get(key) or [""])[-1]


def raw_words(text: str, field: str) -> list[str]:
    """With their quotes and escapes still in them."""
    words, position, text = [], 0, text.rstrip()
    while position < len(text):
        match = _WORD.match(text, position)
        if match is None:
            raise Invalid(f"{field}: the quote or backslash at {shown(text[position:].strip())} is never closed")
        words.append(match[1])
        position = match.end()
    return words


def unquote(word: str) -> str:
    return "".join(_ESCAPE.sub(_unescape, "".join(parts)) for parts in _QUOTED.findall(word))


def split_words(text: str, field: str) -> list[str]:
    return [unquote(word) for word in raw_words(text, field)]


def _unescape(match: re.Match[str]) -> str:
    if match[5] is not None:
        return _ESCAPED.get(match[5], match[0])
    return chr(int(match[4], 8) if match[4] else int(match[1] or match[2] or match[3], 16))


def substitute(text: str, specifiers: Mapping[str, str]) -> str:
    """Replace the specifiers that are given, and leave the others."""
    return re.sub(r"%(.)", lambda match: specifiers.get(match[1], match[0]), text)


def check_specifiers(text: str, known: str, field: str) -> None:
    for letter in re.findall(r"%(.)", text):
        if letter.isalnum() and letter not in known:
            raise Invalid(f"{field}: the specifier %{letter} is not supported here; write %% for a percent sign")


def parse_boolean(text: str, field: str) -> bool:
    if text.lower() not in (*_TRUE, *FALSE):
        raise Invalid(f"{field}: {shown(text)} is neither true nor false")
    return text.lower() in _TRUE


def parse_span(text: str, field: str) -> float:
    """Seconds."""
    if text == "infinity":
        return math.inf
    parts = _SPAN.findall(text)
    if not parts or _SPAN.sub("", text) or any(unit not in _SECONDS for _, unit in parts):
        raise Invalid(f"{field}: {shown(text)} is not a time span such as 30, 500ms or 1min 30s")
    return sum(float(number) * _SECONDS[unit] for number, unit in parts)


def parse_size(text: str, field: str) -> int:
    """Bytes. To systemd, 1K is 1024."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise Invalid(f"{field}: {shown(text)} is not a size such as 512M or 4G")
    return int(Decimal(match[1]) * 1024 ** " KMGTP".index(match[2] or " "))
