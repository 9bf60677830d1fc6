"""The journal's newest entries, which all readers of a replica share. Each keeps only its own place in them."""

from collections import deque

from coordinator.events.entries import Commit
from ring.journal import Position

_NAMES_KEPT = 50_000


class Tail:
    def __init__(self, start: Position) -> None:
        self.start = self.end = start
        """It holds every entry from `start` up to `end`."""
        self._commits = deque[Commit]()
        self._names = 0

    def extend(self, commits: list[Commit], end: Position) -> None:
        self._commits += commits
        self._names += sum(len(commit.names) for commit in commits)
        self.end = end
        while self._names > _NAMES_KEPT:
            dropped = self._commits.popleft()
            self._names -= len(dropped.names)
            self.start = dropped.position.following()

    def since(self, position: Position) -> list[Commit]:
        commits = []
        for commit in reversed(self._commits):  # Most readers are near the end.
            if commit.position < position:
                break
            commits.append(commit)
        return commits[::-1]
