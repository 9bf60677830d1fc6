"""Follow a process's log, and find its errors."""

import re
from collections.abc import Collection, Iterator
from pathlib import Path

_ENTRY = re.compile(r"^(?=\d{4}-\d\d-\d\d \S+ [A-Z]+ )", re.MULTILINE)
_ERROR = re.compile(r"\A\S+ \S+ (ERROR|CRITICAL) ")
_TRACEBACK = "Traceback (most recent call last)"


class LogTail:
    """What is written to a log from now on."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = path.stat().st_size if path.exists() else 0

    def read(self) -> str:
        """The whole lines that are new since the last read."""
        if not self.path.exists():
            return ""
        with self.path.open("rb") as log:
            log.seek(self._offset)
            data = log.read()
        data = data[: data.rfind(b"\n") + 1]
        self._offset += len(data)
        return data.decode(errors="replace")


def errors_in(text: str, expected: Collection[str] = ()) -> Iterator[str]:
    """Each error or traceback, as its first and last line. An error whose text has an `expected` phrase is left out."""
    for entry in _ENTRY.split(text):
        if _TRACEBACK in entry or (_ERROR.match(entry) and not any(phrase in entry for phrase in expected)):
            lines = entry.strip().splitlines()
            yield " ... ".join(dict.fromkeys((lines[0], lines[-1].strip())))
