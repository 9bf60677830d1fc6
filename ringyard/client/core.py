"""What the asynchronous client's calls, of every area, stand on."""

from collections.abc import AsyncIterator
from typing import Self

from ringyard.client.errors import Unavailable
from ringyard.client.replies import Page, Reply, read_reply
from ringyard.client.transport import Query, Transport

_PAGE_ITEMS = 1_000


class AsyncCore:
    _transport: Transport

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections."""
        await self._transport.close()

    async def _fetch(
        self, kind: type[Reply], method: str, *path: str, query: Query | None = None, body: object = None
    ) -> Reply:
        """A call that changes nothing, whatever its method."""
        try:
            answer = await self._transport.call(method, *path, query=query, body=body)
        except Unavailable as error:
            raise Unavailable(error.detail) from None
        return read_reply(kind, answer.unwrap())

    async def _delete(self, collection: str, name: str) -> None:
        answer = await self._transport.call("DELETE", collection, name)
        if not (answer.status == 404 and answer.after_lost_send):
            answer.unwrap()

    async def _list(self, kind: type[Reply], collection: str, filters: Query) -> AsyncIterator[Reply]:
        cursor: str | int | None = None
        while True:
            page = await self._fetch(Page, "GET", collection, query={**filters, "limit": _PAGE_ITEMS, "cursor": cursor})
            for item in page.items:
                yield read_reply(kind, item)
            if (cursor := page.next) is None:  # A short or empty page is not the end.
                return
