"""Two searches over a test that is slow. What each returns has passed the test, even if the test is not monotonic."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


async def highest(passes: Callable[[int], Awaitable[bool]], known: int, most: int) -> int:
    """The highest number up to `most` that passes. `known` does."""
    while known < most:
        middle = (known + most + 1) // 2
        if await passes(middle):
            known = middle
        else:
            most = middle - 1
    return known


async def fewest(
    passes: Callable[[list[T]], Awaitable[bool]], items: Sequence[T], go_on: Callable[[], bool]
) -> list[T]:
    """A part of `items`, which pass, that passes and has none to spare. Later items are given up first.

    Whole runs are left out while that works, so a few that matter among many are found in few tests.
    """
    kept, run = list(items), len(items)
    while run > 1:
        run, end = (run + 1) // 2, len(kept)
        while end > 0 and go_on():
            start = max(end - run, 0)
            rest = kept[:start] + kept[end:]
            if rest and await passes(rest):
                kept = rest
            end = start
    return kept
