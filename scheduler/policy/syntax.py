"""A CEL rule's syntax tree, and its static analysis: what it reads, what it may cost, which numbers are decimals.

The library exposes the tree only as a serialized `cel.expr.ParsedExpr`.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from scheduler.policy import documents
from scheduler.policy.rules import NOW

NodeKind = Literal["int", "double", "text", "null", "constant", "name", "select", "has", "call", "list", "map", "loop"]

INDEX, CHOICE = "_[_]", "_?_:_"

_VARINT, _FIXED_64, _BYTES = 0, 1, 2


@dataclass(frozen=True)
class SyntaxNode:
    kind: NodeKind
    offset: int
    """In characters, from the start of the source."""
    text: str = ""
    """The text itself, or the name of a variable, field or function."""
    parts: tuple["SyntaxNode", ...] = ()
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

    def walk(self) -> Iterator["SyntaxNode"]:
        yield self
        for part in self.parts:
            yield from part.walk()


def read_tree(serialized: bytes) -> SyntaxNode:
    """The field numbers are those of cel/expr/syntax.proto. The message comes wrapped in an `Any`."""
    parsed = _fields(_fields(serialized)[2][0])
    positions = map(_fields, _fields(parsed[3][0])[4])
    offsets = {entry[1][0]: sum(entry[2]) for entry in positions}

    def read(data: bytes) -> SyntaxNode:
        expression = _fields(data)
        offset = offsets.get(sum(expression.pop(2, [])), 0)
        ((number, (body,)),) = expression.items()
        fields = _fields(body)

        def node(kind: NodeKind, text: list[bytes], parts: list[bytes]) -> SyntaxNode:
            return SyntaxNode(kind, offset, b"".join(text).decode(), tuple(map(read, parts)))

        match number:
            case 3:
                kinds: dict[int, NodeKind] = {1: "null", 3: "int", 5: "double", 6: "text"}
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


_REMAINDER, _MATCHES = "_%_", "matches"
_ARITHMETIC = ("_+_", "_-_", "_*_", "_/_", "-_")
_COMPARISONS = ("_<_", "_<=_", "_>_", "_>=_", "_==_", "_!=_")
_MATCH_STEPS = 100
_MOST_LOOPS = 2


def paths(node: SyntaxNode) -> Iterator[tuple[str, ...]]:
    """Each name with the fields and constant keys that follow it, as in `host.metrics['load']`."""
    if path := _path(node):
        yield path
    else:
        for part in node.parts:
            yield from paths(part)


def count_steps(node: SyntaxNode) -> int:
    """An estimate of one evaluation's work."""
    if node.kind == "loop":
        over, *body = node.parts
        rounds = len(over.parts) if over.kind in ("list", "map") else documents.ASSUMED_ITEMS
        return count_steps(over) + rounds * sum(map(count_steps, body))
    return (_MATCH_STEPS if node.kind == "call" and node.text == _MATCHES else 1) + sum(map(count_steps, node.parts))


def loop_too_deep(node: SyntaxNode, placement_context: int = 0) -> SyntaxNode | None:
    """A loop in or after two others. Each can multiply the size of a value, however few its steps."""
    placement_context += node.kind == "loop"
    if placement_context > _MOST_LOOPS:
        return node
    return next(filter(None, (loop_too_deep(part, placement_context) for part in node.parts)), None)


def whole_decimals(node: SyntaxNode) -> Iterator[SyntaxNode]:
    """Whole numbers that are reckoned with decimals. CEL would fail on `load * 2`, and only when it is evaluated."""
    if node.kind == "call" and node.text in (*_COMPARISONS, *_ARITHMETIC, CHOICE):
        sides = [list(_terms(side)) for side in (node.parts if node.text in _COMPARISONS else (node,))]
        beside_decimal = any(_is_decimal(term) for terms in sides for term in terms)
        for terms in sides:
            if any(map(_is_decimal, terms)) or (beside_decimal and all(term.kind == "int" for term in terms)):
                yield from (term for term in terms if term.kind == "int")
    for part in node.parts:
        yield from whole_decimals(part)


def decimal_remainder(tree: SyntaxNode) -> SyntaxNode | None:
    """CEL has none, and says so only when it is evaluated."""
    remainders = (node for node in tree.walk() if node.kind == "call" and node.text == _REMAINDER)
    return next((node for node in remainders if any(_is_decimal(t) for side in node.parts for t in _terms(side))), None)


def data_as_time(tree: SyntaxNode) -> SyntaxNode | None:
    """A value of a request, a host or the site that is used as a time or a duration, which none of them is."""
    for node in tree.walk():
        if node.kind != "call":
            continue
        with_time = node.text in (*_COMPARISONS, *_ARITHMETIC) and any(map(_is_time, node.parts))
        operands = node.parts if with_time else node.parts[:1] if node.text.startswith("get") else ()
        if any(_is_decimal(term) for operand in operands for term in _terms(operand)):
            return node
    return None


def _is_time(node: SyntaxNode) -> bool:
    return any(
        term.dotted == NOW or (term.kind == "call" and term.text in ("timestamp", "duration")) for term in _terms(node)
    )


def _terms(node: SyntaxNode) -> Iterator[SyntaxNode]:
    if node.kind == "call" and node.text in (*_ARITHMETIC, CHOICE):
        for part in node.parts[node.text == CHOICE :]:
            yield from _terms(part)
    else:
        yield node


def _is_decimal(node: SyntaxNode) -> bool:
    """Every number in a rule's variables is one."""
    if node.kind == "double" or (node.kind == "call" and node.text == "double"):
        return True
    root = node
    while root.is_lookup:
        root = root.parts[0]
    return root is not node and root.kind == "name"


def _path(node: SyntaxNode) -> tuple[str, ...]:
    if node.kind == "name":
        return (node.text,)
    if node.kind in ("select", "has"):
        last = node.text
    elif node.is_lookup and node.parts[1].kind == "text":
        last = node.parts[1].text
    else:
        return ()
    before = _path(node.parts[0])
    return (*before, last) if before else ()
