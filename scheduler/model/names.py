"""Valid names, labels and resources, and suggestions for misspelt ones."""

import difflib
import re
from collections.abc import Iterable, Sequence

from scheduler.model import limits
from scheduler.model.errors import Invalid

_MOST_LISTED = 6
DEFAULT_TENANT = "default"

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@-]{0,252}")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


def shown(value: object) -> str:
    """A user's value as it appears in an error: quoted if it is text, on one line, and short."""
    text = repr(value) if isinstance(value, str) else str(value)
    return text if len(text) <= 80 else text[:77] + "..."


def check_name(name: str, field: str) -> str:
    if not _NAME.fullmatch(name):
        raise Invalid(
            f"{field}: {shown(name)} is not a valid name; use 1 to 253 of A-Z a-z 0-9 . _ : @ -, "
            "starting with a letter or digit"
        )
    return name


def check_text(text: str, field: str, most_chars: int = limits.LABEL_CHARS) -> str:
    if len(text) > most_chars:
        raise Invalid(f"{field}: {shown(text)} is longer than the limit of {most_chars} characters")
    if _CONTROL.search(text):
        raise Invalid(f"{field}: {shown(text)} contains a control character")
    return text


def check_key(key: str, field: str, most_chars: int = limits.LABEL_CHARS) -> str:
    """A label's or a resource's name."""
    if not key or key != key.strip():
        raise Invalid(f"{field}: the name {shown(key)} is empty, or starts or ends with a space")
    return check_text(key, field, most_chars)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message; empty if nothing is close."""
    by_lower_case = {name.lower(): name for name in sorted(known) if name != word}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.6)
    return f"; did you mean {shown(by_lower_case[close[0]])}?" if close else ""


def listed(names: Sequence[str]) -> str:
    """Some names in a sentence, of which only the first few are spelt out."""
    if len(names) > _MOST_LISTED:
        names = [*names[: _MOST_LISTED - 1], f"{len(names) - _MOST_LISTED + 1:,} more"]
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
