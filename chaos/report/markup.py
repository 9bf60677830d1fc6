"""Build HTML and SVG so that any plain string stays text."""

import itertools
from collections.abc import Iterable
from html import escape


class Markup(str):
    __slots__ = ()


Content = str | Iterable["Content"]


def element(tag: str, *content: Content, **attributes: object) -> Markup:
    """In an attribute's name, a trailing underscore is dropped and the others become hyphens."""
    written = "".join(itertools.starmap(_attribute, attributes.items()))
    return Markup(f"<{tag}{written}>{_joined(content)}</{tag}>")


def _attribute(name: str, value: object) -> str:
    name = name.rstrip("_").replace("_", "-")
    text = f"{value:.1f}" if isinstance(value, float) else str(value)
    return f' {name}="{escape(text)}"'


def _joined(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else escape(content)
    return "".join(map(_joined, content))
