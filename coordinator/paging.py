"""Walk a bucketed folder of the store, a page at a time."""

import base64
import binascii
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from ring.store import Store
from scheduler.errors import Invalid
from scheduler.records import BUCKETS, bucket_path

T = TypeVar("T")

_NAMES_PER_READ = 200
_NAMES_PER_PAGE = 50_000  # Bounds the work of a page whose filter passes few. Such a page may be short.
_WEIGHT_PER_PAGE = 50_000
_BUCKETS_PER_READ = 128


class Page(NamedTuple, Generic[T]):
    items: list[T]
    next: str | None


async def read_page(
    store: Store,
    folder: str,
    cursor: str | None,
    limit: int,
    load: Callable[[Sequence[str]], Awaitable[Sequence[T | None]]],
    weigh: Callable[[T], int] = lambda _item: 1,
    prefix: str = "",
) -> Page[T]:
    """`load` gives each name's item, or None to leave it out. A page ends early once its items weigh too much.

    Names without the `prefix` are never looked at, so no cursor can give one away.
    """
    after = place_of(cursor)
    items: list[T] = []
    last, weight, seen, bucket, window = after, 0, 0, after[0], 1
    while bucket < BUCKETS:
        buckets = range(bucket, min(bucket + window, BUCKETS))
        listings = await store.children([bucket_path(folder, each) for each in buckets])
        places = [(b, name) for b, names in zip(buckets, listings, strict=True) for name in names if (b, name) > after]
        places = [place for place in places if place[1].startswith(prefix)]
        for first in range(0, len(places), _NAMES_PER_READ):
            part = places[first : first + _NAMES_PER_READ]
            for place, item in zip(part, await load([name for _, name in part]), strict=True):
                full = item is not None and (len(items) == limit or weight >= _WEIGHT_PER_PAGE)
                if full or seen == _NAMES_PER_PAGE:
                    return Page(items, cursor_of(last))
                if item is not None:
                    items.append(item)
                    weight += weigh(item)
                last, seen = place, seen + 1
        bucket = buckets.stop
        if len(places) <= limit and sum(map(len, listings)) < _NAMES_PER_PAGE // 8:
            window = min(8 * window, _BUCKETS_PER_READ)
    return Page(items, None)


def cursor_of(place: tuple[int, str]) -> str:
    return base64.urlsafe_b64encode(b"1" + bytes([place[0]]) + place[1].encode()).decode().rstrip("=")


def place_of(cursor: str | None) -> tuple[int, str]:
    if not cursor:
        return 0, ""
    try:
        raw = base64.b64decode(cursor + "=" * (-len(cursor) % 4), b"-_", validate=True)
        if len(raw) > 2 and raw.startswith(b"1"):
            return raw[1], raw[2:].decode("ascii")
    except (binascii.Error, ValueError):
        pass
    raise Invalid("cursor: use the `next` of an earlier page, unchanged")
