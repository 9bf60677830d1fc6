"""The base of the asynchronous client: it calls a declared endpoint, and reads its reply."""

from collections.abc import AsyncIterator, Mapping
from decimal import Decimal
from typing import Any, Self, TypeVar

import msgspec

from ringyard.api.endpoints import Endpoint
from ringyard.api.replies import Listing, RingyardError
from ringyard.client.errors import Unavailable
from ringyard.client.transport import Answer, Query, Transport

Reply = TypeVar("Reply")
Amounts = Mapping[str, int | float | Decimal | str]

_PAGE_ITEMS = 1_000


class AsyncCore:
    """The base of `AsyncClient`. The helpers take an endpoint, and the names for the parameters of its path."""

    _transport: Transport

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        """Close the connections."""
        await self._transport.close()

    async def _answer(
        self,
        endpoint: Endpoint[Any],
        *names: str,
        query: Query | None = None,
        body: object = None,
        held_seconds: float = 0.0,
    ) -> Answer:
        """The answer as it is, error or not."""
        path = endpoint.segments(*names)
        return await self._transport.call(endpoint.method, *path, query=query, body=body, held_seconds=held_seconds)

    async def _send(
        self, endpoint: Endpoint[Any], *names: str, query: Query | None = None, body: object = None
    ) -> None:
        """A change whose reply is not needed."""
        (await self._answer(endpoint, *names, query=query, body=body)).unwrap()

    async def _change(
        self, endpoint: Endpoint[Reply], *names: str, query: Query | None = None, body: object = None
    ) -> Reply:
        return read_reply(endpoint.reply, (await self._answer(endpoint, *names, query=query, body=body)).unwrap())

    async def _fetch(
        self, endpoint: Endpoint[Reply], *names: str, query: Query | None = None, body: object = None
    ) -> Reply:
        """A call that changes nothing, whatever its method, so that its outcome is never unknown."""
        try:
            return await self._change(endpoint, *names, query=query, body=body)
        except Unavailable as error:
            raise Unavailable(error.detail) from None

    async def _delete(self, endpoint: Endpoint[Any], name: str, query: Query | None = None) -> None:
        answer = await self._answer(endpoint, name, query=query)
        if not (answer.status == 404 and answer.after_lost_send):
            answer.unwrap()

    async def _list(self, endpoint: Endpoint[Any], kind: type[Reply], **filters: str | None) -> AsyncIterator[Reply]:
        """Items are read one by one, so that each has its `raw`."""
        cursor: str | None = None
        while True:
            answer = await self._answer(endpoint, query={**filters, "limit": _PAGE_ITEMS, "cursor": cursor})
            page = read_reply(Listing[dict[str, Any]], answer.unwrap())
            for item in page.items:
                yield read_reply(kind, item)
            if (cursor := page.next) is None:  # A short or empty page is not the end.
                return


def read_reply(kind: type[Reply], document: Mapping[str, Any]) -> Reply:
    present = {name: value for name, value in document.items() if value is not None}
    try:
        return msgspec.convert(present | {"raw": document}, kind)
    except msgspec.ValidationError as error:
        raise RingyardError(f"the reply is not a Ringyard {kind.__name__.lower()}: {error}") from None


def seconds_text(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:f}s"
