"""Selectors and taints: which hosts a request's `where` admits, and how they are written and read."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, TypeVar

from msgspec import Struct

from scheduler.model import limits
from scheduler.model.amounts import BYTE_RESOURCES, lacks_size_unit, parse_quantity, units_per_whole
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_key, check_text, shown

Operator = Literal["in", "notin", "exists", "absent", ">", ">=", "<", "<=", "or"]

HOST_LABEL = "host"
RESOURCE_PREFIX = "resource:"
COMPARISONS = {">": operator.gt, ">=": operator.ge, "<": operator.lt, "<=": operator.le}

_WORD = r"[^\s,()=!<>]"
_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_BARE = rf"""(?!["']){_WORD}*+"""
_VALUE = rf"(?:{_QUOTED}|{_BARE})"
_TERM = (
    rf"!\s*+(?P<absent>{_WORD}++)|(?P<key>{_WORD}++)"
    rf"(?:\s*+(?P<sign>==|=|!=|[<>]=?+)(?:\s*+(?P<value>{_VALUE}))?"
    rf"|\s++(?P<set>in|notin)\s*+\((?!\s*+\))(?P<values>(?:\s*+{_VALUE}\s*+,)*+\s*+{_VALUE}\s*+)\))?"
)
_OR = re.compile(r"""(?:\s++|(?<=[)"']))[oO][rR](?=[\s(!])""")
# `or` is no reserved word: it is an operator only where a term has ended and another follows.
_WHOLE_TERM = re.compile(rf"(?:{_TERM})(?=\s*+(?:[,)]|\Z)|{_OR.pattern})")
_START_OF_TERM = re.compile(rf"(?:{_TERM})?\s*+")
_COMMA, _OPEN, _CLOSE, _END, _SPACE = (re.compile(rf"\s*+{mark}") for mark in (",", r"\(", r"\)", r"\Z", ""))
_LISTED = re.compile(rf"\s*+({_VALUE})\s*+,")
_NEEDS_NO_QUOTES = re.compile(_BARE)
_SIGNS: dict[str, Operator] = {"=": "in", "==": "in", "!=": "notin"}
_EXAMPLES = """write it like 'zone in (a,b), !spot, (ghz>=3 or model="H100 SXM")'"""
_PAST_ANY_AMOUNT = 2**63 - 1


class Requirement(Struct, frozen=True, order=True, array_like=True, gc=False):
    """One term of a selector: a test of a label or a resource, or an `or` of selectors."""

    key: str
    operator: Operator
    values: tuple[str, ...] = ()
    branches: "tuple[tuple[Requirement, ...], ...]" = ()
    """Only of an `or`, which has no key: two or more, sorted."""

    @property
    def resource(self) -> str | None:
        """The resource that its key stands for, on a host that has no label of that very name."""
        return self.key.removeprefix(RESOURCE_PREFIX) if self.key.startswith(RESOURCE_PREFIX) else None

    def accepts(self, value: str | None) -> bool:
        """`value` is the host's label, or None if it has no such label."""
        if self.operator in ("in", "notin"):
            return (value in self.values) == (self.operator == "in")
        if self.operator in ("exists", "absent"):
            return (value is not None) == (self.operator == "exists")
        amount, bound = None if value is None else parse_quantity(value), parse_quantity(self.values[0])
        return amount is not None and bound is not None and COMPARISONS[self.operator](amount, bound)

    def accepts_units(self, units: int) -> bool:
        """`units` is the host's amount of the resource; 0 if it has none."""
        return (units in named_units(self)) != (self.operator == "notin")


Selector = tuple[Requirement, ...]
"""All must hold. Sorted, so that two spellings of one selector are equal."""


@lru_cache(maxsize=1024)
def named_units(term: Requirement) -> range | frozenset[int]:
    """The amounts that a term on a resource accepts; for `notin`, those that it refuses."""
    scale = units_per_whole(term.resource or "")
    amounts = [amount * scale for amount in map(parse_quantity, term.values) if amount is not None]
    if term.operator in ("in", "notin"):
        return frozenset(int(amount) for amount in amounts if amount % 1 == 0 and 0 <= amount < _PAST_ANY_AMOUNT)
    if term.operator in ("exists", "absent"):
        return range(1, _PAST_ANY_AMOUNT) if term.operator == "exists" else range(1)
    if not amounts:
        return range(0)
    edge = math.ceil(amounts[0]) if term.operator in (">=", "<") else math.floor(amounts[0]) + 1
    edge = min(max(edge, 0), _PAST_ANY_AMOUNT)
    return range(edge, _PAST_ANY_AMOUNT) if term.operator in (">", ">=") else range(edge)


def all_of(selectors: Iterable[Selector]) -> Selector:
    return tuple(sorted({term for selector in selectors for term in selector}))


def any_of(selectors: Iterable[Selector]) -> Selector:
    """For one or more that are not empty."""
    branches = set[Selector]()
    for selector in selectors:
        branches.update(selector[0].branches if len(selector) == 1 and selector[0].branches else [selector])
    return branches.pop() if len(branches) == 1 else (Requirement("", "or", (), tuple(sorted(branches))),)


def leaves(selector: Selector) -> Iterator[Requirement]:
    """The terms that test a label or a resource, in every branch."""
    for term in selector:
        if not term.branches:
            yield term
        for branch in term.branches:
            yield from leaves(branch)


def selector_form(selector: Selector) -> str | dict[str, list[str]]:
    """The selector as a user would write it. Only text can hold every operator."""
    if all(term.operator == "in" for term in selector) and len({term.key for term in selector}) == len(selector):
        return {term.key: list(term.values) for term in selector}
    return selector_text(selector)


def selector_text(selector: Selector) -> str:
    several = len(selector) > 1
    return ", ".join(f"({_term_text(term)})" if term.branches and several else _term_text(term) for term in selector)


def value_text(value: str) -> str:
    """A label's value as a selector spells it."""
    return value if _NEEDS_NO_QUOTES.fullmatch(value) else '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'


def _term_text(term: Requirement) -> str:
    if term.branches:
        return " or ".join(map(selector_text, term.branches))
    if term.operator in ("exists", "absent"):
        return term.key if term.operator == "exists" else f"!{term.key}"
    if len(term.values) == 1:
        sign = {"in": "=", "notin": "!="}.get(term.operator, term.operator)
        return term.key + sign + (value_text(term.values[0]) or '""')  # Or an `or` after it could pass for the value.
    return f"{term.key} {term.operator} ({','.join(map(value_text, term.values))})"


def parse_selector(where: str | Mapping[str, str | Sequence[str]], field: str) -> Selector:
    selector = _Parser(where, field).whole() if isinstance(where, str) else _from_map(where, field)
    terms = list(leaves(selector))
    _check_size(len(terms), field)
    for term in terms:
        check_key(term.key, field)
        for value in term.values:
            check_text(value, f"{field}.{term.key}")
    return selector


def joined_text(texts: Sequence[str], field: str) -> str:
    """The text of one selector that holds where all of these do."""
    if len(texts) == 1:
        return texts[0]
    selectors = [parse_selector(text, field) for text in texts]
    if not all(selectors):
        raise Invalid(f"{field}: is empty")
    return selector_text(all_of(selectors))


def _check_size(terms: int, field: str) -> None:
    if terms > limits.LABELS:
        raise TooLarge(f"{field}: more than {limits.LABELS} terms; the limit is {limits.LABELS}")


def _from_map(where: Mapping[str, str | Sequence[str]], field: str) -> Selector:
    terms = []
    for key, allowed in where.items():
        values = (allowed,) if isinstance(allowed, str) else tuple(sorted(set(allowed)))
        if not values:
            raise Invalid(f"{field}: the list of values for {shown(key)} is empty, so no host could match")
        terms.append(Requirement(key, "in", values))
    return tuple(sorted(terms))


class _Parser:
    """A recursive descent through a selector's text. `,` binds tighter than `or`."""

    def __init__(self, text: str, field: str) -> None:
        self._text, self._field = text, field
        self._position = self._terms = 0

    def whole(self) -> Selector:
        if self._take(_END):
            return ()
        selector = self._any(0)
        if not self._take(_END):
            raise self._error("expected `,` or `or`")
        return selector

    def _any(self, depth: int) -> Selector:
        branches = [self._all(depth)]
        while self._take(_OR):
            branches.append(self._all(depth))
        return any_of(branches)

    def _all(self, depth: int) -> Selector:
        parts = [self._part(depth)]
        while self._take(_COMMA):
            parts.append(self._part(depth))
        return all_of(parts)

    def _part(self, depth: int) -> Selector:
        if not self._take(_OPEN):
            return (self._term(),)
        if depth == limits.SELECTOR_DEPTH:
            raise self._error(f"parentheses nest past the limit of {limits.SELECTOR_DEPTH}")
        selector = self._any(depth + 1)
        if not self._take(_CLOSE):
            raise self._error("expected `)`")
        return selector

    def _term(self) -> Requirement:
        self._terms += 1
        _check_size(self._terms, self._field)
        self._take(_SPACE)
        match = self._take(_WHOLE_TERM)
        if match is None:
            self._take(_START_OF_TERM)
            raise self._error(_EXAMPLES)
        if match["absent"]:
            return Requirement(match["absent"], "absent")
        if match["set"]:
            values = tuple(sorted(set(map(_unquoted, _LISTED.findall(match["values"] + ",")))))
            return Requirement(match["key"], match["set"], values)
        if not match["sign"]:
            return Requirement(match["key"], "exists")
        term = Requirement(match["key"], _SIGNS.get(match["sign"], match["sign"]), (_unquoted(match["value"] or ""),))
        if term.operator in COMPARISONS and (fault := _fault_of_bound(term)):
            self._position = match.end("sign")
            raise self._error(fault)
        return term

    def _take(self, pattern: re.Pattern[str]) -> Any:
        if match := pattern.match(self._text, self._position):
            self._position = match.end()
        return match

    def _error(self, advice: str) -> Invalid:
        self._take(_SPACE)
        rest = self._text[self._position :]
        place = f"character {self._position + 1}, {shown(rest) if rest else 'its end'}"
        return Invalid(f"{self._field}: cannot read the selector at {place}; {advice}")


def _fault_of_bound(term: Requirement) -> str | None:
    (bound,) = term.values
    if parse_quantity(bound) is None:
        return f"{term.operator} takes an amount, such as 3, 2.5 or 64Gi"
    if term.resource in BYTE_RESOURCES and lacks_size_unit(bound):
        return f"{term.resource} is counted in bytes, so give a unit such as Mi or Gi"
    return None


def _unquoted(text: str) -> str:
    return re.sub(r"""\\(["'\\])""", r"\1", text[1:-1]) if text.startswith(('"', "'")) else text


TAINT = "taint"
"""The reason for a host with a label that keeps it for the requests whose `where` asks for that label."""

TAINT_LABELS: dict[str, str | None] = {"ringyard/platform": None, "ringyard/taints": "none"}
"""Each with the one value, if any, that is no taint. Only its bridge starts work on a platform's host."""

Hosts = TypeVar("Hosts", bound=Any)
"""A truth value for one host, or a mask for many."""


def taints_in(labels: Mapping[str, str]) -> list[str]:
    return [key for key, harmless in TAINT_LABELS.items() if labels.get(key, harmless) != harmless]


def tolerates(where: Selector, key: str) -> bool:
    """Whether it could admit a host with this taint."""
    return any(key in _taints_asked(term) for term in leaves(where))


def tolerations(where: Selector, matching: Callable[[Selector], Hosts]) -> dict[frozenset[str], Hosts]:
    """Sets of taints, each with the hosts on which `where` asks for all of them.

    A branch of an `or` asks only on the hosts that it matches, so `a or b` admits just what `a` or `b` would alone.
    """
    found = {frozenset[str](): matching(())}
    for term in where:
        options = [
            (taints, hosts & matching(branch))
            for branch in term.branches
            for taints, hosts in tolerations(branch, matching).items()
            if taints
        ]
        if taints := _taints_asked(term):
            options.append((taints, matching((term,) if term.key == HOST_LABEL else ())))
        for before, so_far in list(found.items()):
            for taints, hosts in options:
                found[before | taints] = found.get(before | taints, False) | (so_far & hosts)
    return found


def _taints_asked(term: Requirement) -> frozenset[str]:
    """To name a host is to ask for all its taints. Ruling some values out is not asking for the others."""
    if term.key == HOST_LABEL and term.operator == "in":
        return frozenset(TAINT_LABELS)
    return frozenset([term.key] if term.key in TAINT_LABELS and term.operator in ("in", "exists") else ())
