"""Label selectors and taints: which hosts a request's `where` admits."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from scheduler.model import limits
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_key, check_text, shown

# Which hosts a `where` means: a map of labels, or a Kubernetes selector string.

Operator = Literal["in", "notin", "exists", "absent", ">", "<"]

_WORD = r"[^\s,()=!<>]"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_BARE = rf"""(?!["']){_WORD}*+"""
_VALUE = rf"(?:{_QUOTED}|{_BARE})"
_TERM = re.compile(
    rf"\s*+(?:!\s*+(?P<absent>{_WORD}++)|(?P<key>{_WORD}++)"
    rf"(?:\s*+(?P<sign>==|=|!=|>|<)\s*+(?P<value>{_VALUE})"
    rf"|\s++(?P<set>in|notin)\s*+\((?!\s*+\))(?P<values>(?:\s*+{_VALUE}\s*+,)*+\s*+{_VALUE}\s*+)\))?)"
    r"\s*+(?P<end>,|\Z)"
)
_LISTED = re.compile(rf"\s*+({_VALUE})\s*+,")
_NEEDS_NO_QUOTES = re.compile(_BARE)
_INTEGER = re.compile(r"-?[0-9]{1,18}")
_SIGNS: dict[str, Operator] = {"=": "in", "==": "in", "!=": "notin", ">": ">", "<": "<", "in": "in", "notin": "notin"}


class Requirement(Struct, frozen=True, order=True, array_like=True, gc=False):
    key: str
    operator: Operator
    values: tuple[str, ...] = ()

    def accepts(self, value: str | None) -> bool:
        """`value` is the host's label, or None if it has no such label."""
        if self.operator in ("in", "notin"):
            return (value in self.values) == (self.operator == "in")
        if self.operator in ("exists", "absent"):
            return (value is not None) == (self.operator == "exists")
        if value is None or not _INTEGER.fullmatch(value):
            return False
        return int(value) > int(self.values[0]) if self.operator == ">" else int(value) < int(self.values[0])


Selector = tuple[Requirement, ...]
"""All must hold. Sorted, so that two spellings of one selector are equal."""


def parse_selector(where: str | Mapping[str, str | Sequence[str]], field: str) -> Selector:
    terms = _from_text(where, field) if isinstance(where, str) else _from_map(where, field)
    if len(terms) > limits.LABELS:
        raise TooLarge(f"{field}: {len(terms)} terms; the limit is {limits.LABELS}")
    for term in terms:
        check_key(term.key, field)
        for value in term.values:
            check_text(value, f"{field}.{term.key}")
    return tuple(sorted(set(terms)))


def selector_form(selector: Selector) -> str | dict[str, list[str]]:
    """The selector as a user would write it. Only text can hold every operator."""
    if all(term.operator == "in" for term in selector) and len({term.key for term in selector}) == len(selector):
        return {term.key: list(term.values) for term in selector}
    return selector_text(selector)


def selector_text(selector: Selector) -> str:
    return ", ".join(map(_term_text, selector))


def value_text(value: str) -> str:
    """A label's value as a selector spells it."""
    return value if _NEEDS_NO_QUOTES.fullmatch(value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _unquoted(text: str) -> str:
    return re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]) if text.startswith(('"', "'")) else text


def _term_text(term: Requirement) -> str:
    if term.operator in ("exists", "absent"):
        return term.key if term.operator == "exists" else f"!{term.key}"
    if len(term.values) == 1:
        return term.key + {"in": "=", "notin": "!="}.get(term.operator, term.operator) + value_text(term.values[0])
    return f"{term.key} {term.operator} ({','.join(map(value_text, term.values))})"


def _from_map(where: Mapping[str, str | Sequence[str]], field: str) -> list[Requirement]:
    terms = []
    for key, allowed in where.items():
        values = (allowed,) if isinstance(allowed, str) else tuple(sorted(set(allowed)))
        if not values:
            raise Invalid(f"{field}: the list of values for {shown(key)} is empty, so no host could match")
        terms.append(Requirement(key, "in", values))
    return terms


def _from_text(text: str, field: str) -> list[Requirement]:
    terms: list[Requirement] = []
    position, more = 0, bool(text.strip())
    while more:
        match = _TERM.match(text, position)
        term = _term(match) if match else None
        if match is None or term is None:
            raise Invalid(
                f"{field}: cannot read the selector at character {position + 1}, {shown(text[position:])}; "
                """write it like 'zone in (a,b), tier=web, !spot', and a value with spaces like 'model="H100 SXM"'"""
            )
        terms.append(term)
        position, more = match.end(), match["end"] == ","
    return terms


def _term(match: re.Match[str]) -> Requirement | None:
    if match["absent"]:
        return Requirement(match["absent"], "absent")
    if match["sign"]:
        if match["sign"] in (">", "<") and not _INTEGER.fullmatch(match["value"]):
            return None
        return Requirement(match["key"], _SIGNS[match["sign"]], (_unquoted(match["value"]),))
    if match["set"]:
        values = tuple(sorted(set(map(_unquoted, _LISTED.findall(match["values"] + ",")))))
        return Requirement(match["key"], _SIGNS[match["set"]], values)
    return Requirement(match["key"], "exists")


# Taints: labels that keep a host for the requests whose `where` asks for it.

TAINT = "taint"
"""Its name among a refusal's reasons."""

TAINT_LABELS: dict[str, str | None] = {"ringyard/platform": None, "ringyard/taints": "none"}
"""Each with the one value, if any, that is no taint. Only its bridge starts work on a platform's host."""


def taints_in(labels: Mapping[str, str]) -> list[str]:
    return [key for key, harmless in TAINT_LABELS.items() if labels.get(key, harmless) != harmless]


def tolerates(where: Selector, key: str) -> bool:
    """Whether it asks for hosts with this label. Ruling some values out is not asking for the others."""
    return any(term.key == key and term.operator in ("in", "exists") for term in where)
