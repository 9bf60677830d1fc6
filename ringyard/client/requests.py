"""The client's calls about requests: placing, waiting, explaining, the queue, and events."""

import asyncio
import contextlib
import math
import time
import uuid
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from typing import Any

import aiohttp

from ringyard.api import cluster as cluster_api
from ringyard.api import explain as explain_api
from ringyard.api import requests as requests_api
from ringyard.api.cluster import Event
from ringyard.api.explain import Capacity, Explanation, Plan
from ringyard.api.replies import RingyardError
from ringyard.api.requests import Batch, Request
from ringyard.client import wire
from ringyard.client.core import Amounts, AsyncCore, read_reply, seconds_text
from ringyard.client.errors import ApiError, Refused, Unavailable, error_from
from ringyard.client.transport import BUSY, TRY_AGAIN, Answer, Query
from scheduler.model.jobs import ARRAY_SIZE
from scheduler.model.limits import BODY_BYTES, REQUESTS_IN_BATCH

_POLL_SECONDS = 30.0
_SILENT_SECONDS = 35.0
"""Three heartbeats."""
_RECONNECT_SECONDS = 0.1


class RequestCalls(AsyncCore):
    async def submit(
        self, request: Mapping[str, Any] | None = None, /, *, dry_run: bool = False, **fields: Any
    ) -> Request:
        """Place a request, given as the API's document, as keywords, or as both. Raises `Refused`."""
        body = _with_id({**(request or {}), **fields})
        if dry_run:
            answer = await self._answer(requests_api.SUBMIT, query={"dry_run": "true"}, body=body)
            return replace(read_reply(Request, answer.unwrap()), uid=None)  # A plan is no holder of the id.
        return await self._place(body, after_lost_send=False)

    async def submit_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Request | RingyardError]:
        """Place up to 1,000 requests, each on its own. Returns, in order, each request or its error."""
        bodies = [_with_id(request) for request in requests]
        with _naming(bodies):
            whole = await self._answer(requests_api.SUBMIT_BATCH, body={"requests": bodies})
        results = read_reply(Batch, whole.unwrap()).results
        answers = [Answer(result.status, result.body, whole.after_lost_send) for result in results]
        return await asyncio.gather(*map(self._finish_batch_entry, bodies, answers))

    async def submit_array(self, request: Mapping[str, Any], size: int, /) -> list[Request | RingyardError]:
        """Submit `size` independent copies, with the ids ID-0 and so on. Without a `wait`, each waits forever.

        Returns, in order, each request or its error. A repeat with the same id adds those that are missing.
        """
        if not 1 <= size <= ARRAY_SIZE:
            raise ValueError(f"an array has 1 to {ARRAY_SIZE} requests, not {size}")
        named = {"wait": "forever", **_with_id(request)}
        bodies = [named | {"id": f"{named['id']}-{index}", "array": named["id"]} for index in range(size)]
        step = max(min(REQUESTS_IN_BATCH, BODY_BYTES // 4 // len(wire.encode(bodies[-1]))), 1)
        return [each for at in range(0, size, step) for each in await self.submit_batch(bodies[at : at + step])]

    def list_array(self, name: str, /, *, tenant: str | None = None) -> AsyncIterator[Request]:
        """The requests of one array, in no particular order."""
        return self._list(requests_api.LIST_REQUESTS, Request, array=name, tenant=tenant)

    async def release(self, request: Request | str, /, *, tenant: str | None = None, uid: str | None = None) -> None:
        """Release a request, or an id. Releasing what is absent is not an error."""
        if isinstance(request, Request):
            if request.uid is None:
                raise ValueError("a dry run holds nothing, so it cannot be released")
            await self._delete_request(request.id, request.tenant, request.uid)
            return
        if uid is None:
            # Without a uid, a repeat of the release could free the id's next holder.
            holder = await self._answer(requests_api.GET_REQUEST, request, query={"tenant": tenant})
            uid = None if holder.status == 404 else read_reply(Request, holder.unwrap()).uid
        await self._delete_request(request, tenant, uid)

    async def get_request(self, id: str, /, *, tenant: str | None = None) -> Request:
        """One request."""
        return await self._fetch(requests_api.GET_REQUEST, id, query={"tenant": tenant})

    def list_requests(
        self, *, state: str | None = None, tenant: str | None = None, group: str | None = None
    ) -> AsyncIterator[Request]:
        """The requests of one tenant or `group`, or all that the caller may see, in no particular order."""
        return self._list(requests_api.LIST_REQUESTS, Request, state=state, tenant=tenant, group=group)

    def list_queue(self, *, tenant: str | None = None) -> AsyncIterator[Request]:
        """The pending requests, in the order in which they are served."""
        return self._list(requests_api.LIST_QUEUE, Request, tenant=tenant)

    async def renew(self, request: Request | str, /, *, tenant: str | None = None, uid: str | None = None) -> Request:
        """Restart a lease. For a request that has ended, it raises `ApiError` with the code `not_placed`."""
        id, query = _holder_of(request, tenant, uid)
        return await self._change(requests_api.RENEW, id, query=query)

    async def resize(
        self,
        request: Request | str,
        /,
        resources: Amounts | None = None,
        *,
        count: int | None = None,
        member: str | None = None,
        tenant: str | None = None,
        uid: str | None = None,
    ) -> Request:
        """Change the named resources of a member's instances, where they stand; 0 drops one. Raises `Refused`.

        Or give their `count`: instances are added under the request's rules, or the highest indexes are dropped.
        """
        id, query = _holder_of(request, tenant, uid)
        body = {"member": member, "resources": resources} | ({} if count is None else {"count": count})
        return await self._change(requests_api.RESIZE, id, query=query, body=body)

    async def update_request(
        self, request: Request | str, /, *, tenant: str | None = None, uid: str | None = None, **fields: Any
    ) -> Request:
        """Change `priority`, `wait`, `duration` or `max_runtime`. None lifts a limit. Raises `Refused`."""
        id, query = _holder_of(request, tenant, uid)
        return await self._change(requests_api.UPDATE_REQUEST, id, query=query, body=fields)

    async def fail_request(
        self,
        request: Request | str,
        /,
        *,
        cause: str,
        ends: bool = True,
        tenant: str | None = None,
        uid: str | None = None,
    ) -> Request:
        """Report that a platform has refused a request. It shows the cause, and if it `ends`, stays as `failed`."""
        id, query = _holder_of(request, tenant, uid)
        return await self._change(requests_api.FAIL_REQUEST, id, query=query, body={"cause": cause, "ends": ends})

    async def adopt(self, work: Iterable[Mapping[str, Any]], /) -> list[Request | RingyardError]:
        """Book work on the hosts where it already runs. Each entry gets its request, or its error."""
        outcomes: list[Request | RingyardError] = []
        entries = iter(work)
        while some := list(islice(entries, requests_api.WORK_IN_CALL)):
            answer = await self._answer(requests_api.ADOPT, body={"work": some})
            for each in read_reply(Batch, answer.unwrap()).results:
                outcomes.append(
                    read_reply(Request, each.body) if each.status < 300 else error_from(each.status, each.body)
                )
        return outcomes

    async def plan(self, request: Mapping[str, Any] | None = None, /, **fields: Any) -> Plan:
        """Where a request would go, and which wishes that meets. It holds nothing. Raises `Refused`."""
        return await self._fetch(explain_api.PLAN, body={**(request or {}), **fields})

    async def explain(
        self,
        request: Mapping[str, Any] | Request | str | None = None,
        /,
        *,
        host: str | None = None,
        budget: float | None = None,
        **fields: Any,
    ) -> Explanation:
        """Why a request fits or does not, and what would help; or, for a stored one or its id, where it is.

        `host` adds the verdict on that host. `budget` is the seconds that the cluster may search for.
        """
        query = {"host": host, "budget": seconds_text(budget)}
        if not isinstance(request, Request | str):
            return await self._fetch(explain_api.EXPLAIN, query=query, body={**(request or {}), **fields})
        if fields.keys() - {"tenant"}:
            raise ValueError("a stored request is explained as it stands; of its fields, give only `tenant`")
        id, tenant = (request, fields.get("tenant")) if isinstance(request, str) else (request.id, request.tenant)
        return await self._fetch(explain_api.EXPLAIN_REQUEST, id, query={**query, "tenant": tenant})

    async def capacity(
        self,
        request: Mapping[str, Any] | None = None,
        /,
        *,
        budget: float | None = None,
        **fields: Any,
    ) -> Capacity:
        """How many more such requests fit, and what runs out first."""
        body = {**(request or {}), **fields}
        return await self._fetch(explain_api.CAPACITY, query={"budget": seconds_text(budget)}, body=body)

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
            answer = await self._answer(requests_api.GET_REQUEST, id, query=query, held_seconds=seconds)
            found = read_reply(Request, answer.unwrap())
            if found.uid != (uid := uid or found.uid):
                detail = f"the request {id} was released, and its id has been used again"
                raise error_from(404, {"status": 404, "code": "not_found", "detail": detail})
            seconds = min(deadline - time.monotonic(), _POLL_SECONDS)
            if found.state != state or seconds <= 0:
                return found

    async def wait_for_end(
        self, request: Request | str, /, timeout: float | None = None, *, tenant: str | None = None
    ) -> Request:
        """The request once it has ended, in any way; or as it is after `timeout` seconds. Raises like `wait`."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        found = await self.get_request(request, tenant=tenant) if isinstance(request, str) else request
        while found.ended_at is None:
            found = await self.wait(found, max(deadline - time.monotonic(), 0), state=found.state)
            if time.monotonic() >= deadline:
                break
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
                *cluster_api.STREAM_EVENTS.segments(), query=query, silent_seconds=_SILENT_SECONDS
            ) as reply:
                with contextlib.suppress(aiohttp.ClientError, TimeoutError):
                    async for id, data in _blocks(reply.content.iter_any()):
                        after = id or after
                        if data:
                            yield _event(data)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _place(self, body: Mapping[str, Any], *, after_lost_send: bool) -> Request:
        with _naming([body], after_lost_send):
            answer = await self._answer(requests_api.SUBMIT, body=body)
        return await self._conclude(body, answer, after_lost_send or answer.after_lost_send)

    async def _conclude(self, body: Mapping[str, Any], answer: Answer, after_lost_send: bool) -> Request:
        if after_lost_send and isinstance(answer.error(), Refused):
            # The lost send could still land, and hold room that the caller was told it did not get.
            with _naming([body], after_lost_send):
                await self._delete_request(body["id"], body.get("tenant"), uid=None)
        return read_reply(Request, answer.unwrap())

    async def _finish_batch_entry(self, body: Mapping[str, Any], answer: Answer) -> Request | RingyardError:
        try:
            if answer.status in TRY_AGAIN:
                return await self._place(body, after_lost_send=answer.after_lost_send or answer.status != BUSY)
            return await self._conclude(body, answer, answer.after_lost_send)
        except (ApiError, Unavailable) as error:
            return error

    async def _delete_request(self, id: str, tenant: str | None, uid: str | None) -> None:
        await self._send(requests_api.RELEASE, id, query={"tenant": tenant, "uid": uid})


def _with_id(request: Mapping[str, Any]) -> Mapping[str, Any]:
    """The id is fixed before the first send, because it is what makes a repeat harmless."""
    return {**request, "id": uuid.uuid4().hex} if request.get("id") is None else request


@contextmanager
def _naming(bodies: Sequence[Mapping[str, Any]], after_lost_send: bool = False) -> Iterator[None]:
    """Tell a caller who got no answer which ids to repeat or release; it may not have chosen them."""
    try:
        yield
    except Unavailable as error:
        ids = tuple(str(body["id"]) for body in bodies)
        raise Unavailable(error.detail, error.outcome_unknown or after_lost_send, ids) from None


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


def _holder_of(request: Request | str, tenant: str | None, uid: str | None) -> tuple[str, Query]:
    if isinstance(request, Request):
        tenant, uid, request = request.tenant, request.uid, request.id
    return request, {"tenant": tenant, "uid": uid}
