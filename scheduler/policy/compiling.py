"""Turn a rule's text into a checked CEL program, or into an error with its position."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Literal

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional

from scheduler.model.errors import Invalid
from scheduler.model.names import did_you_mean, shown
from scheduler.policy import documents, missing, syntax
from scheduler.policy.missing import Insertion
from scheduler.policy.rules import TYPES, CompiledRule, Reads
from scheduler.policy.syntax import SyntaxNode, read_tree

Role = Literal["when", "filter", "score", "gate"]

_VISIBLE = {
    "when": ("request",),
    "gate": ("site", "request", "now"),
    "filter": ("host", "site", "request", "now"),
    "score": ("host", "site", "request", "now"),
}
_CEL_TYPES = {
    "text": cel.Type.STRING,
    "bool": cel.Type.BOOL,
    "number": cel.Type.DYN,
    "time": cel.Type.TIMESTAMP,
    **dict.fromkeys(("texts", "maps"), cel.Type.List(cel.Type.DYN)),
    **dict.fromkeys(("map", "amounts", "texts by name"), cel.Type.Map(cel.Type.STRING, cel.Type.DYN)),
}
_EXACT_TYPES = _CEL_TYPES | {
    "number": cel.Type.DOUBLE,
    "texts": cel.Type.List(cel.Type.STRING),
    "maps": cel.Type.List(_CEL_TYPES["map"]),
    "amounts": cel.Type.Map(cel.Type.STRING, cel.Type.DOUBLE),
    "texts by name": cel.Type.Map(cel.Type.STRING, cel.Type.STRING),
}
_HARMLESS = re.compile(
    r"'(_(==|!=|<=?|>=?|\?_:)_|@in)' applied to (?=.*\bdouble\b)(?=.*\bu?int\b)"
    r"|'_(==|!=|\?_:)_' applied to .*null_type|'_\[_\]' applied to '\(list.*, double\)'"
)
"""Mismatches that work when the rule runs: whole numbers compared with decimals, and anything with null."""
_NOT_A_TIME = "this is not a time or a duration; write timestamp(text), or duration(string(int(seconds)) + 's')"
_PROBLEM = re.compile(r"<input>:(-?\d+):(-?\d+): (.*)")
_UNDECLARED = re.compile(r"undeclared reference to '([^']*)'")
_STATUS = re.compile(r"^[A-Z_]+: | \[[A-Z_]+\]$")
_WHOLE_NUMBER = re.compile(r"-?\s*[0-9]+(?![0-9xX])")
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_SLIPS = {
    r"=(?!=)": "compare with ==",
    r"(?i)(and|or)\b": "write && and ||",
    r"[kKMGT]i?B?\b": "amounts are plain numbers, such as 4e9 for 4G",
}
_TRIALS = {"matches": "''.matches(text)", "timestamp": "timestamp(text)", "duration": "duration(text)"}
"""Functions whose constant argument is parsed only when they run. So is the time zone of `getHours` and its like."""


class _Broken(Exception):
    def __init__(self, message: str, offset: int = 0) -> None:
        self.message, self.offset = message, offset


def check_rule(source: str, role: Role, field: str) -> CompiledRule:
    """For a rule that is being set. Raises `Invalid`."""
    with _positioned(source, field):
        rule = _rule(source, role)
        _check_types(source, role)
        return rule


def compile_rule(source: str, role: Role) -> CompiledRule:
    """For a stored rule, which a type error in a branch that it never takes should not stop. Raises `Invalid`."""
    with _positioned(source, role):
        return _rule(source, role)


@contextmanager
def _positioned(source: str, field: str) -> Iterator[None]:
    try:
        yield
    except _Broken as broken:
        before = source[: broken.offset]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        raise Invalid(f"{field}: line {line}, column {column}: {broken.message}", line=line, column=column) from None


@lru_cache(maxsize=4 * documents.POLICIES)
def _rule(source: str, role: Role) -> CompiledRule:
    if len(source) > documents.RULE_CHARS:
        raise _Broken(f"the rule is longer than the limit of {documents.RULE_CHARS} characters", documents.RULE_CHARS)
    if surrogate := _SURROGATE.search(source):
        raise _Broken("this is not a character", surrogate.start())
    tree = _parse(source, role)
    _check_cost(tree)
    points = _decimal_points(source, tree)
    _check_result(_compile(_environment(role), source, role, points).return_type(), role)
    _check_constants(tree)
    if remainder := syntax.decimal_remainder(tree):
        raise _Broken("% takes whole numbers; write int(x) % 2", remainder.offset)
    defaults = missing.defaults(source, tree, missing.NO_NUMBER if role == "score" else missing.FALSE)
    program = _compile(_environment(role, optionals=True), source, role, [*points, *defaults])
    return CompiledRule(program, _reads(tree, role))


def _check_types(source: str, role: Role) -> None:
    """A rule runs with most types open, so that 1 equals 1.0 and anything may be null. This check knows them."""
    tree = _parse(source, role)
    if misuse := syntax.data_as_time(tree):
        raise _Broken(_NOT_A_TIME, misuse.offset)
    points = _decimal_points(source, tree)
    try:
        _check_result(_environment(role, exact=True).compile(_inserted(source, points)).return_type(), role)
    except RuntimeError as error:
        for problem in _PROBLEM.finditer(str(error)):
            if not _HARMLESS.search(problem[3]):
                raise _broken(problem, source, role, points) from None


@cache
def _environment(role: Role, *, exact: bool = False, optionals: bool = False) -> cel.Env:
    types = _EXACT_TYPES if exact else _CEL_TYPES
    extensions = [ext_optional.ExtOptional()] if optionals else []
    return cel.NewEnv(variables={name: types[TYPES[name]] for name in _names(role)}, extensions=extensions)


def _names(role: Role) -> list[str]:
    return [name for name in TYPES if name.partition(".")[0] in _VISIBLE[role]]


def _parse(source: str, role: Role) -> SyntaxNode:
    return read_tree(_compile(_environment(role), source, role, check=False).serialize())


def _decimal_points(source: str, tree: SyntaxNode) -> list[Insertion]:
    numbers = (_WHOLE_NUMBER.match(source, node.offset) for node in syntax.whole_decimals(tree))
    return sorted({(number.end(), ".0") for number in numbers if number})


def _inserted(source: str, insertions: Sequence[Insertion]) -> str:
    for offset, text in sorted(insertions, reverse=True):
        source = source[:offset] + text + source[offset:]
    return source


def _compile(
    environment: cel.Env, source: str, role: Role, insertions: Sequence[Insertion] = (), *, check: bool = True
) -> cel.Expression:
    try:
        return environment.compile(_inserted(source, insertions), disable_check=not check)
    except RuntimeError as error:
        if problem := _PROBLEM.search(str(error)):
            raise _broken(problem, source, role, insertions) from None
        raise _Broken(_STATUS.sub("", str(error))[:200]) from None


def _broken(problem: re.Match[str], source: str, role: Role, insertions: Sequence[Insertion]) -> _Broken:
    """The library's complaint, at its place in the rule as it was written."""
    lines_before = _inserted(source, insertions).split("\n")[: max(int(problem[1]) - 1, 0)]
    offset = sum(len(line) + 1 for line in lines_before) + max(int(problem[2]) - 1, 0)
    for at, text in sorted(insertions):
        if at < offset:
            offset = max(at, offset - len(text))
    return _Broken(_reworded(_STATUS.sub("", problem[3]), role, source[offset:]), offset)


def _reworded(message: str, role: Role, rest: str) -> str:
    """`rest` is the rule from the error on."""
    undeclared = _UNDECLARED.match(message)
    if undeclared is None:
        if "overload" in message and "int" in message and "double" in message:
            return f"{message[:200]}; convert with double() or int()"
        slips = _SLIPS.items() if message.startswith("Syntax") else ()
        return message[:200] + next((f"; {hint}" for slip, hint in slips if re.match(slip, rest)), "")
    if rest.startswith("("):
        return f"standard CEL has no function {shown(undeclared[1])}"
    name = ".".join(undeclared[1].split(".")[:2])
    root, _, field = name.partition(".")
    if root in _VISIBLE[role]:
        fields = [each.partition(".")[2] for each in TYPES if each.startswith(f"{root}.")]
        if did_you_mean(field, fields):  # With their root in common, any two names would seem alike.
            return f"{shown(name)} is unknown{did_you_mean(name, (f'{root}.{each}' for each in fields))}"
        return f"{shown(name)} is unknown; `{root}` has the fields {', '.join(fields)}"
    return f"{shown(name)} is unknown; `{role}` can read {', '.join(_VISIBLE[role])}"


def _check_cost(tree: SyntaxNode) -> None:
    if loop := syntax.loop_too_deep(tree):
        raise _Broken("at most two of all, exists, exists_one, filter and map may be nested or chained", loop.offset)
    if (steps := syntax.count_steps(tree)) > documents.RULE_STEPS:
        first_loop = next((node for node in tree.walk() if node.kind == "loop"), tree)
        raise _Broken(f"the rule may take {steps} steps; the limit is {documents.RULE_STEPS}", first_loop.offset)


def _check_result(result: cel.Type, role: Role) -> None:
    wanted = (cel.Type.DOUBLE, cel.Type.INT, cel.Type.UINT) if role == "score" else (cel.Type.BOOL,)
    if result not in (*wanted, cel.Type.DYN):
        gives = "a number" if role == "score" else "true or false"
        raise _Broken(f"`{role}` must give {gives}, but this gives {result.name().lower()}")


def _check_constants(tree: SyntaxNode) -> None:
    for node in tree.walk():
        if node.kind == "call" and node.parts and (argument := node.parts[-1]).kind == "text":
            trial = "timestamp(0).getHours(text)" if node.text.startswith("get") else _TRIALS.get(node.text)
            if trial and (result := _trial(trial).eval(data={"text": argument.text})).type() == cel.Type.ERROR:
                raise _Broken(f"{shown(argument.text)}: {_STATUS.sub('', result.value())[:200]}", argument.offset)


@cache
def _trial(source: str) -> cel.Expression:
    return cel.NewEnv(variables={"text": cel.Type.STRING}).compile(source)


def _reads(tree: SyntaxNode, role: Role) -> Reads:
    reads: dict[str, tuple[str, ...] | None] = {}
    names = _names(role)
    for path in syntax.paths(tree):
        path = (path[0].removeprefix("."), *path[1:])
        length = 1 if path[0] in names else 2
        if (name := ".".join(path[:length])) in names:  # Any other is a loop's variable, or a type.
            keys, key = reads.get(name, ()), path[length : length + 1]
            reads[name] = tuple(sorted({*keys, *key})) if key and keys is not None else None
    return reads
