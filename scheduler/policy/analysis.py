"""What can be told of a rule from its syntax: what it reads, what it may cost, and which numbers are decimals."""

from collections.abc import Iterator

from scheduler.policy import limits
from scheduler.policy.syntax import CHOICE, Node
from scheduler.policy.variables import NOW

_REMAINDER, _MATCHES = "_%_", "matches"
_ARITHMETIC = ("_+_", "_-_", "_*_", "_/_", "-_")
_COMPARISONS = ("_<_", "_<=_", "_>_", "_>=_", "_==_", "_!=_")
_MATCH_STEPS = 100
_MOST_LOOPS = 2


def paths(node: Node) -> Iterator[tuple[str, ...]]:
    """Each name with the fields and constant keys that follow it, as in `host.metrics['load']`."""
    if path := _path(node):
        yield path
    else:
        for part in node.parts:
            yield from paths(part)


def steps(node: Node) -> int:
    """An estimate of one evaluation's work."""
    if node.kind == "loop":
        over, *body = node.parts
        rounds = len(over.parts) if over.kind in ("list", "map") else limits.ASSUMED_ITEMS
        return steps(over) + rounds * sum(map(steps, body))
    return (_MATCH_STEPS if node.kind == "call" and node.text == _MATCHES else 1) + sum(map(steps, node.parts))


def loop_too_deep(node: Node, around: int = 0) -> Node | None:
    """A loop in or after two others. Each can multiply the size of a value, however few its steps."""
    around += node.kind == "loop"
    if around > _MOST_LOOPS:
        return node
    return next(filter(None, (loop_too_deep(part, around) for part in node.parts)), None)


def whole_decimals(node: Node) -> Iterator[Node]:
    """Whole numbers that are reckoned with decimals. CEL would fail on `load * 2`, and only when it is evaluated."""
    if node.kind == "call" and node.text in (*_COMPARISONS, *_ARITHMETIC, CHOICE):
        sides = [list(_terms(side)) for side in (node.parts if node.text in _COMPARISONS else (node,))]
        beside_decimal = any(_is_decimal(term) for terms in sides for term in terms)
        for terms in sides:
            if any(map(_is_decimal, terms)) or (beside_decimal and all(term.kind == "int" for term in terms)):
                yield from (term for term in terms if term.kind == "int")
    for part in node.parts:
        yield from whole_decimals(part)


def decimal_remainder(tree: Node) -> Node | None:
    """CEL has none, and says so only when it is evaluated."""
    remainders = (node for node in tree.walk() if node.kind == "call" and node.text == _REMAINDER)
    return next((node for node in remainders if any(_is_decimal(t) for side in node.parts for t in _terms(side))), None)


def data_as_time(tree: Node) -> Node | None:
    """A value of a request, a host or the site that is used as a time or a duration, which none of them is."""
    for node in tree.walk():
        if node.kind != "call":
            continue
        with_time = node.text in (*_COMPARISONS, *_ARITHMETIC) and any(map(_is_time, node.parts))
        operands = node.parts if with_time else node.parts[:1] if node.text.startswith("get") else ()
        if any(_is_decimal(term) for operand in operands for term in _terms(operand)):
            return node
    return None


def _is_time(node: Node) -> bool:
    return any(
        term.dotted == NOW or (term.kind == "call" and term.text in ("timestamp", "duration")) for term in _terms(node)
    )


def _terms(node: Node) -> Iterator[Node]:
    if node.kind == "call" and node.text in (*_ARITHMETIC, CHOICE):
        for part in node.parts[node.text == CHOICE :]:
            yield from _terms(part)
    else:
        yield node


def _is_decimal(node: Node) -> bool:
    """Every number in a rule's variables is one."""
    if node.kind == "double" or (node.kind == "call" and node.text == "double"):
        return True
    root = node
    while root.is_lookup:
        root = root.parts[0]
    return root is not node and root.kind == "name"


def _path(node: Node) -> tuple[str, ...]:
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
