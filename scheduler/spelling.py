"""Suggest the name that a user probably meant."""

import difflib
from collections.abc import Iterable

from scheduler.names import shown


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A clause to append to a message; empty if nothing is close."""
    by_lower_case = {name.lower(): name for name in sorted(known) if name != word}
    close = difflib.get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.6)
    return f"; did you mean {shown(by_lower_case[close[0]])}?" if close else ""
