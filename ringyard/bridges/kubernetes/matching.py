"""What Kubernetes' selectors and tolerations match."""

import re
from collections.abc import Iterable, Mapping

from ringyard.bridges.kubernetes.objects import Expression, Labels, NodeTerm, Pod, PodTerm, Selector, Taint, Toleration

NODE_NAME = "<name>"
"""Stands among a node's labels for its name. No real label is spelled so."""

_INTEGER = re.compile(r"[+-]?[0-9]{1,18}")


def holds(expression: Expression, labels: Labels) -> bool:
    value, values = labels.get(expression.key), expression.values
    match expression.operator:
        case "In":
            return value in values
        case "NotIn":
            return value not in values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
        case "Gt" | "Lt":
            return value is not None and len(values) == 1 and _compares(value, expression.operator, values[0])
    return False  # An operator from a later release must not pass for met.


def selects(selector: Selector | None, labels: Labels) -> bool:
    """An absent selector matches nothing, and an empty one everything."""
    return (
        selector is not None
        and selector.match_labels.items() <= labels.items()
        and all(holds(expression, labels) for expression in selector.match_expressions)
    )


def expressions_of(term: NodeTerm) -> list[Expression]:
    """The only field that a term may name is the node's name."""
    fields = [Expression(NODE_NAME, each.operator, each.values) for each in term.match_fields]
    return [*term.match_expressions, *fields]


def any_term_holds(terms: Iterable[NodeTerm], labels: Labels) -> bool:
    """An empty term matches no node."""
    return any(found and all(holds(each, labels) for each in found) for found in map(expressions_of, terms))


def means(term: PodTerm, holder: Pod, other: Pod, namespaces: Mapping[str, Labels]) -> bool:
    """Whether `other` is one of the pods that the term of `holder` is about."""
    namespace = other.metadata.namespace
    if stays_in_namespace(term):
        in_scope = namespace == holder.metadata.namespace
    else:
        in_scope = namespace in term.namespaces or selects(term.namespace_selector, namespaces.get(namespace, {}))
    return in_scope and selects(term.label_selector, other.metadata.labels)


def stays_in_namespace(term: PodTerm) -> bool:
    return not term.namespaces and term.namespace_selector is None


def tolerated(taints: Iterable[Taint], tolerations: tuple[Toleration, ...]) -> bool:
    return all(any(_tolerates(toleration, taint) for toleration in tolerations) for taint in taints)


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    if toleration.operator in ("", "Equal"):
        return toleration.value == taint.value
    return toleration.operator == "Exists"


def _compares(value: str, operator: str, bound: str) -> bool:
    if not (_INTEGER.fullmatch(value) and _INTEGER.fullmatch(bound)):
        return False
    return int(value) > int(bound) if operator == "Gt" else int(value) < int(bound)
