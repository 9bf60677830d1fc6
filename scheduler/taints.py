"""Taints: labels that keep a host for the requests whose `where` asks for it."""

from collections.abc import Mapping

from scheduler.selectors import Selector

TAINT = "taint"
"""Its name among a refusal's reasons."""

TAINT_LABELS: dict[str, str | None] = {"ringyard/platform": None, "ringyard/taints": "none"}
"""Each with the one value, if any, that is no taint. Only its bridge starts work on a platform's host."""


def taints_in(labels: Mapping[str, str]) -> list[str]:
    return [key for key, harmless in TAINT_LABELS.items() if labels.get(key, harmless) != harmless]


def tolerates(where: Selector, key: str) -> bool:
    """Whether it asks for hosts with this label. Ruling some values out is not asking for the others."""
    return any(term.key == key and term.operator in ("in", "exists") for term in where)
