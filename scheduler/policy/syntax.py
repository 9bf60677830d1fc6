"""A CEL expression's syntax tree. The library gives it out only as a serialized `cel.expr.ParsedExpr`."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

Kind = Literal["int", "double", "text", "null", "constant", "name", "select", "has", "call", "list", "map", "loop"]

INDEX, CHOICE = "_[_]", "_?_:_"

_VARINT, _FIXED_64, _BYTES = 0, 1, 2


@dataclass(frozen=True)
class Node:
    kind: Kind
    offset: int
    """In characters, from the start of the source."""
    text: str = ""
    """The text itself, or the name of a variable, field or function."""
    parts: tuple["Node", ...] = ()
    """A method's target comes first, as does what a loop runs over."""

    @property
    def is_lookup(self) -> bool:
        """Whether it is `a.b` or `a[b]`."""
        return self.kind == "select" or (self.kind == "call" and self.text == INDEX)

    @property
    def dotted(self) -> str:
        """Its text if it is a name with fields, as `host.labels` is. Otherwise empty."""
        if self.kind == "select" and (before := self.parts[0].dotted):
            return f"{before}.{self.text}"
        return self.text.removeprefix(".") if self.kind == "name" else ""

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def read_tree(serialized: bytes) -> Node:
    """The field numbers are those of cel/expr/syntax.proto. The message comes wrapped in an `Any`."""
    parsed = _fields(_fields(serialized)[2][0])
    positions = map(_fields, _fields(parsed[3][0])[4])
    offsets = {entry[1][0]: sum(entry[2]) for entry in positions}

    def read(data: bytes) -> Node:
        expression = _fields(data)
        offset = offsets.get(sum(expression.pop(2, [])), 0)
        ((number, (body,)),) = expression.items()
        fields = _fields(body)

        def node(kind: Kind, text: list[bytes], parts: list[bytes]) -> Node:
            return Node(kind, offset, b"".join(text).decode(), tuple(map(read, parts)))

        match number:
            case 3:
                kinds: dict[int, Kind] = {1: "null", 3: "int", 5: "double", 6: "text"}
                return node(kinds.get(next(iter(fields)), "constant"), fields[6], [])
            case 4:
                return node("name", fields[1], [])
            case 5:
                return node("has" if any(fields[3]) else "select", fields[2], fields[1])
            case 6:
                return node("call", fields[2], fields[1] + fields[3])
            case 7:
                return node("list", [], fields[1])
            case 8:
                return node("map", [], [part for entry in map(_fields, fields[2]) for part in entry[3] + entry[4]])
            case _:
                return node("loop", [], fields[2] + fields[5] + fields[6])

    return read(parsed[2][0])


def _fields(data: bytes) -> defaultdict[int, list[Any]]:
    fields: defaultdict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(data):
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            number, at = _varint(data, at)
            fields[tag >> 3].append(number)
            continue
        size, at = _varint(data, at) if tag & 7 == _BYTES else (8 if tag & 7 == _FIXED_64 else 4, at)
        fields[tag >> 3].append(data[at : at + size])
        at += size
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while True:
        byte, at = data[at], at + 1
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            return number, at
