"""Lists of hosts as Slurm writes them: `login,gpu[01-16],rack[1-2]n[1,3,5-9]`."""

import itertools
import math
import re

from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import shown

NAMES_IN_FILE = 250_000

_LONGEST_PATTERN = 253
_PATTERN = re.compile(r"(?:[^,\s\[\]]|\[[^\[\]]*\])++")
_BRACKETS = re.compile(r"\[([^\[\]]*)\]")
_SPAN = re.compile(r"\s*([0-9]{1,18})(?:-([0-9]{1,18}))?\s*")


class Expander:
    """Counts the names before it makes them, so that a few bytes cannot ask for billions."""

    def __init__(self, most: int = NAMES_IN_FILE) -> None:
        self._most = self._left = most

    def expand(self, text: str, field: str) -> list[str]:
        if not re.fullmatch(r"(?:[^\[\]]|\[[^\[\]]*\])*+", text):
            raise Invalid(f"{field}: the brackets in {shown(text)} do not pair up")
        return [name for pattern in _PATTERN.findall(text) for name in self._names(pattern, field)]

    def spend(self, names: int, field: str, text: str) -> None:
        self._left -= names
        if self._left < 0:
            raise TooLarge(f"{field}: with {shown(text)}, the file expands past the limit of {self._most:,} names")

    def _names(self, pattern: str, field: str) -> list[str]:
        parts = _BRACKETS.split(pattern)
        if len(_BRACKETS.sub("0", pattern)) > _LONGEST_PATTERN:
            raise Invalid(f"{field}: {shown(pattern)} is longer than a name may be")
        brackets = [spans(inside, field) for inside in parts[1::2]]
        self.spend(math.prod(sum(len(numbers) for numbers, _ in each) for each in brackets), field, pattern)
        choices = [[part] for part in parts]
        choices[1::2] = [[f"{number:0{width}}" for numbers, width in each for number in numbers] for each in brackets]
        return ["".join(chosen) for chosen in itertools.product(*choices)]


def spans(text: str, field: str) -> list[tuple[range, int]]:
    """The numbers in a list such as `01-16,20`, each span with the digits that it is padded to."""
    found = []
    for span in text.split(","):
        match = _SPAN.fullmatch(span)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise Invalid(f"{field}: {shown(span)} is not a number or a rising range such as 01-16")
        found.append((range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])))
    return found
