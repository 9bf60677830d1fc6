"""The client's calls that wait for something to happen."""

import asyncio
import contextlib
import functools
import math
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Concatenate

import aiohttp

from ringyard.client import wire
from ringyard.client.core import AsyncCore
from ringyard.client.errors import RingyardError, error_from
from ringyard.client.replies import Document, Request, read_reply
from ringyard.client.threads import Arguments, BlockingCore, Result, blocking

_POLL_SECONDS = 30.0
_SILENT_SECONDS = 35.0
"""Three heartbeats."""
_RECONNECT_SECONDS = 0.1


@dataclass(frozen=True, kw_only=True, slots=True)
class Event(Document):
    """What happened to a request, a host or a pool. One of the kind `stream` says to list again."""

    id: str
    kind: str
    action: str
    name: str | None = None
    tenant: str | None = None


class AsyncEventCalls(AsyncCore):
    async def wait(
        self,
        request: Request | str,
        /,
        timeout: float | None = None,
        *,
        state: str = "pending",
        tenant: str | None = None,
    ) -> Request:
        """The request, or that of an id, once it has left `state`; or as it still is after `timeout` seconds.

        Raises `ApiError` with the code `not_found` if it has been released, even if its id has a new holder.
        """
        id, uid = (request, None) if isinstance(request, str) else (request.id, request.uid)
        if isinstance(request, Request):
            if uid is None:
                raise ValueError("a dry run holds nothing, so it cannot be waited for")
            tenant = request.tenant
        deadline, seconds = time.monotonic() + (math.inf if timeout is None else timeout), 0.0
        while True:  # The first call does not wait, so that it settles whose holder this is.
            query = {"tenant": tenant, "wait": f"{seconds:.3f}s", "state": state}
            answer = await self._transport.call("GET", "requests", id, query=query, held_seconds=seconds)
            found = read_reply(Request, answer.unwrap())
            if found.uid != (uid := uid or found.uid):
                detail = f"the request {id} was released, and its id has been used again"
                raise error_from(404, {"status": 404, "code": "not_found", "detail": detail})
            seconds = min(deadline - time.monotonic(), _POLL_SECONDS)
            if found.state != state or seconds <= 0:
                return found

    async def events(
        self,
        *,
        kind: str | Sequence[str] | None = None,
        tenant: str | None = None,
        name: str | None = None,
        after: str | None = None,
    ) -> AsyncIterator[Event]:
        """Events from now on, or after the one with this id. It outlasts replicas, and loses or repeats none."""
        kinds = kind if kind is None or isinstance(kind, str) else ",".join(kind)
        while True:
            query = {"kind": kinds, "tenant": tenant, "name": name, "after": after}
            async with await self._transport.open_stream(
                "events", query=query, silent_seconds=_SILENT_SECONDS
            ) as reply:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async for id, data in _blocks(reply.content.iter_any()):
                        after = id or after
                        if data:
                            yield _event(data)
            await asyncio.sleep(_RECONNECT_SECONDS)


async def _blocks(chunks: AsyncIterator[bytes]) -> AsyncIterator[tuple[str, bytes]]:
    """The id and the data of each whole block. One that the connection cut short is left out."""
    rest = b""
    async for chunk in chunks:
        *blocks, rest = (rest + chunk).split(b"\n\n")
        for block in blocks:
            fields = dict(line.partition(b":")[::2] for line in block.split(b"\n"))
            yield fields.get(b"id", b"").strip().decode(errors="replace"), fields.get(b"data", b"")


def _event(data: bytes) -> Event:
    if (document := wire.decode_object(data)) is None:
        raise RingyardError("an event holds no JSON object; is the server a Ringyard replica?")
    return read_reply(Event, document)


def _as_they_come(
    method: Callable[Concatenate[Any, Arguments], AsyncIterator[Result]],
) -> Callable[Concatenate[BlockingCore, Arguments], Iterator[Result]]:
    """Like `iterating`, which would hold an item back until many more had come."""

    @functools.wraps(method)
    def iterate(client: BlockingCore, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Iterator[Result]:
        items = method(client._client, *args, **kwargs)

        async def take() -> Result:
            return await anext(items)

        while True:
            yield client._thread.run(take())

    return iterate


class EventCalls(BlockingCore):
    wait = blocking(AsyncEventCalls.wait)
    events = _as_they_come(AsyncEventCalls.events)
