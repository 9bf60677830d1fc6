"""The tables that other tools export, known by their headers, and what their columns mean.

To recognise another export, add it to `_DIALECTS`. A user's `--column` overrules these meanings.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ringyard.inventory.columns import IGNORE


class Dialect(NamedTuple):
    name: str
    marks: tuple[str, ...]
    """The headers by which it is known."""
    meanings: Mapping[str, str]
    """For a header, the one to read it as."""
    usual: tuple[str, ...] | None = None
    """If given, only these and the `meanings` are read. The others are readings of one moment, or other things."""

    def meanings_for(self, headers: Sequence[str]) -> dict[str, str]:
        unread = [each for each in headers if each and self.usual and _key(each) not in self.usual]
        known = {each: self.meanings[_key(each)] for each in headers if _key(each) in self.meanings}
        return dict.fromkeys(unread, IGNORE) | known


# Both write MB and GB for powers of two.
_DIALECTS = (
    Dialect(
        "OpenStack's hypervisors",
        marks=("hypervisor hostname", "memory mb"),
        meanings={"memory mb": "memory (MiB)", "local gb": "disk (GiB)"}
        | dict.fromkeys(("vcpus used", "memory mb used", "local gb used", "free ram mb", "free disk gb"), IGNORE),
    ),
    Dialect(
        "RVTools' hosts",
        marks=("host", "# cores", "# memory"),
        meanings={"# memory": "memory (MiB)"},
        usual=(
            *("host", "# cores", "in maintenance mode", "in quarantine mode"),
            *("datacenter", "cluster", "cpu model", "vendor", "model", "esx version"),
        ),
    ),
)


def dialect_of(headers: Sequence[str]) -> Dialect | None:
    present = set(map(_key, headers))
    return next((dialect for dialect in _DIALECTS if present.issuperset(dialect.marks)), None)


def _key(header: str) -> str:
    return header.lower().replace("_", " ")
