"""The request index: the leader's list of live requests by age, for lists that go newest first."""

import heapq

from msgspec import Struct, structs

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from ring.link import Method
from scheduler.model.requests import RequestRecord


class RequestSearch(Struct, frozen=True):
    limit: int
    tenant: str | None = None
    state: str | None = None
    text: str = ""
    """A part of the id, in any case."""
    before: tuple[float, str] | None = None
    """The time of submission and the key of the last request of the page before."""


class RequestPage(Struct, frozen=True):
    records: list[RequestRecord]
    """Newest first, without their grants, moves and jobs."""
    total: int
    more: bool


_SEARCH = Method("search_requests", RequestSearch, RequestPage)


class RequestIndex:
    """Follows the request cache, so that a search decodes only the requests that it returns."""

    def __init__(self, context: Context, leader: LeaderState) -> None:
        self._context = context
        self._leader = leader
        self._entries: dict[str, tuple[float, str]] = {}
        """The time of submission and the state, by key."""
        self._moving = 0
        leader.requests.observers.append(self._observe)
        context.link.serve(_SEARCH, self._search)

    @property
    def moving(self) -> int:
        """How many instances hold room on two hosts. Only the leader knows."""
        return self._moving if self._leader.open else 0

    async def search(self, search: RequestSearch) -> RequestPage:
        context = self._context
        return await context.persist(
            lambda ring: context.link.call(ring.coordinator, _SEARCH, search), context.set_seconds
        )

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        if old:
            del self._entries[key]
            self._moving -= len(old.moves)
        if new:
            self._entries[key] = new.submitted_at, new.state
            self._moving += len(new.moves)

    async def _search(self, search: RequestSearch) -> RequestPage:
        await self._leader.catch_up()
        prefix, text = f"{search.tenant}+" if search.tenant else "", search.text.lower()
        found = [
            (at, key)
            for key, (at, state) in reversed(self._entries.items())  # Nearly newest first, which spares the heap.
            if search.state in (None, state)
            and key.startswith(prefix)
            and (not text or text in key.partition("+")[2].lower())
        ]
        older = [place for place in found if place < search.before] if search.before else found
        cached = (self._leader.requests.get(key) for _, key in heapq.nlargest(search.limit, older))
        records = [structs.replace(each.record, grants=(), moves=(), jobs=()) for each in cached if each]
        return RequestPage(records, len(found), len(older) > search.limit)
