"""The request index: the leader's list of live requests by age, for lists that go newest first."""

from collections import defaultdict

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


_Entries = dict[str, tuple[float, str]]
"""The time of submission and the state, by key."""

_SEARCH = Method("search_requests", RequestSearch, RequestPage)


class RequestIndex:
    """Follows the request cache, so that a search decodes only the requests that it returns."""

    def __init__(self, context: Context, leader: LeaderState) -> None:
        self._context = context
        self._leader = leader
        self._by_second = defaultdict[int, _Entries](dict)
        """By the second of submission, so that the newest requests are found without reading the others."""
        self._counts = defaultdict[tuple[str, str], int](int)
        """By tenant and state."""
        self._moving = 0
        leader.requests.observers.append(self._observe)
        context.link.serve(_SEARCH, self._search)

    def count_moving(self) -> int:
        """How many instances hold room on two hosts. Only the leader knows, once it has read the requests."""
        self._leader.keep_open()
        return self._moving if self._leader.open else 0

    async def search(self, search: RequestSearch) -> RequestPage:
        context = self._context
        return await context.persist(
            lambda ring: context.link.call(ring.coordinator, _SEARCH, search), context.set_seconds
        )

    def _observe(self, key: str, old: RequestRecord | None, new: RequestRecord | None) -> None:
        if old:
            entries = self._by_second[second := int(old.submitted_at)]
            del entries[key]
            if not entries:
                del self._by_second[second]
            self._counts[counter := (old.spec.tenant, old.state)] -= 1
            if not self._counts[counter]:
                del self._counts[counter]
            self._moving -= len(old.moves)
        if new:
            self._by_second[int(new.submitted_at)][key] = new.submitted_at, new.state
            self._counts[new.spec.tenant, new.state] += 1
            self._moving += len(new.moves)

    async def _search(self, search: RequestSearch) -> RequestPage:
        await self._leader.catch_up(read_only=True)
        total = sum(
            count
            for (tenant, state), count in self._counts.items()
            if search.tenant in (None, tenant) and search.state in (None, state)
        )
        older, matched = list[tuple[float, str]](), 0
        for second in sorted(self._by_second, reverse=True):
            if matched == total or (len(older) > search.limit and not search.text):
                break
            found = _matching(self._by_second[second], search)
            matched += len(found)
            if len(older) <= search.limit:
                older += sorted((each for each in found if not search.before or each < search.before), reverse=True)
        cached = (self._leader.requests.get(key) for _, key in older[: search.limit])
        records = [structs.replace(each.record, grants=(), moves=(), jobs=()) for each in cached if each]
        return RequestPage(records, matched if search.text else total, len(older) > search.limit)


def _matching(entries: _Entries, search: RequestSearch) -> list[tuple[float, str]]:
    prefix, text, wanted = f"{search.tenant}+" if search.tenant else "", search.text.lower(), search.state
    return [
        (at, key)
        for key, (at, state) in entries.items()
        if wanted in (None, state) and key.startswith(prefix) and (not text or text in key.partition("+")[2].lower())
    ]
