"""Default values: what a rule reads for an annotation, a label or an amount that is missing.

In CEL such a lookup is an error. Each is rewritten as an optional lookup, whose default suits the place where it
stands, so `has` and `in` still see the maps as they are. Readings are left alone: a missing one must open nothing.
"""

import re
from collections.abc import Iterator

from scheduler.policy.rules import METRICS, SITE, TYPES
from scheduler.policy.syntax import CHOICE, SyntaxNode

Insertion = tuple[int, str]
"""An offset in the rule, and the text that goes there."""

NULL, FALSE, NO_NUMBER = "null", "false", "double('NaN')"
_ZERO, _NO_TEXT, _NO_ITEMS, _NO_KEYS = "0.0", "''", "[]", "{}"

_AMOUNTS_OF_MEMBER = ("resources", "shared")
_NUMERIC = ("_<_", "_<=_", "_>_", "_>=_", "_+_", "_-_", "_*_", "_/_", "-_", "double")
_OF_TEXT = ("startsWith", "endsWith", "contains", "matches")
_FIELD = re.compile(r"\.(?:\s|//.*)*(?P<name>\w+|`[^`]*`)")
_TOKEN = re.compile(
    r"""//[^\n]*|[rR]('''|\"\"\"|'|").*?\1|('''|\"\"\"|'|")(?:\\.|[^\\])*?\2|[\[\]]""",
    re.DOTALL,
)


def defaults(source: str, node: SyntaxNode, default: str | None) -> Iterator[Insertion]:
    """`default` is for the node itself. With None, what is missing stays an error."""
    for index, part in enumerate(node.parts):
        yield from defaults(source, part, _default_of(node, index, default))
    if not node.is_lookup or node.dotted in TYPES or not _may_be_missing(node):
        return
    if default != NULL and _is_amount(node):
        default = _ZERO
    if default is None:
        return
    if node.kind == "call":
        start, end = node.offset + 1, _closing_bracket(source, node.offset)
    else:
        field = _FIELD.match(source, node.offset)
        assert field
        start, end = field.span("name")
    yield start, "?"
    yield end, f".orValue(dyn({default}))"


def _default_of(parent: SyntaxNode, index: int, inherited: str | None) -> str | None:
    if parent.is_lookup or parent.kind == "has":
        return None if index else _NO_KEYS
    if parent.kind == "loop":
        return None if index else _NO_ITEMS
    if parent.kind != "call":
        return NULL
    name, beside = parent.text, parent.parts[index - 1]
    if name in ("_==_", "_!=_", "@in"):
        if name == "@in" and index:
            return _NO_ITEMS
        return _ZERO if _is_amount(parent.parts[index]) and beside.kind != "null" else NULL
    if name == CHOICE:
        return inherited if index else FALSE
    if name in ("_&&_", "_||_", "!_"):
        return FALSE
    if name in _NUMERIC:
        return _NO_TEXT if beside.kind == "text" else NO_NUMBER
    if name in _OF_TEXT:
        return None if index else _NO_TEXT
    return {"size": _NO_ITEMS, "type": NULL}.get(name)


def _may_be_missing(lookup: SyntaxNode) -> bool:
    """Whether it is rooted in a variable or a loop's item, other than readings and the names of types."""
    holder, key = lookup.parts[0], lookup.parts[-1]
    may_be_list = TYPES.get(holder.dotted) not in ("map", "amounts", "texts by name")
    if lookup.kind == "call" and may_be_list and key.kind not in ("text", "int"):
        return False  # The index may be a decimal, which an optional lookup does not take.
    while lookup.is_lookup and lookup.dotted not in TYPES:
        lookup = lookup.parts[0]
    return lookup.dotted not in ("", SITE, METRICS, "google")


def _is_amount(node: SyntaxNode) -> bool:
    if not node.is_lookup:
        return False
    holder = node.parts[0]
    if holder.dotted in TYPES:
        return TYPES[holder.dotted] == "amounts"
    in_annotations = any(part.dotted == "request.annotations" for part in holder.walk())
    return holder.kind == "select" and holder.text in _AMOUNTS_OF_MEMBER and not in_annotations


def _closing_bracket(source: str, opening: int) -> int:
    """The offset after it. The syntax tree has only where things start."""
    depth = 0
    for token in _TOKEN.finditer(source, opening):
        depth += {"[": 1, "]": -1}.get(token[0], 0)
        if not depth:
            return token.end()
    raise AssertionError("the rule has been parsed, so its brackets match")
