"""The API's calls. This is their only implementation; `blocking.Client` runs these same methods."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from decimal import Decimal
from typing import Any, TypedDict, Unpack

from ringyard.client import wire
from ringyard.client.bundles import AsyncBundleCalls
from ringyard.client.errors import ApiError, Refused, RingyardError, Unavailable
from ringyard.client.events import AsyncEventCalls
from ringyard.client.explanations import Capacity, Explanation, Plan
from ringyard.client.jobs import AsyncJobCalls
from ringyard.client.ledgers import AsyncLedgerCalls
from ringyard.client.moves import AsyncMoveCalls
from ringyard.client.policies import AsyncPolicyCalls
from ringyard.client.profiles import AsyncProfileCalls
from ringyard.client.queue import AsyncQueueCalls
from ringyard.client.replies import Batch, Cluster, Host, Pool, Request, read_reply
from ringyard.client.settings import DEFAULT_TIMEOUT_SECONDS, read_settings
from ringyard.client.transport import BUSY, TRY_AGAIN, Answer, Transport


class RequestFields(TypedDict, total=False):
    id: str
    tenant: str
    count: int
    resources: Mapping[str, int | float | Decimal | str]
    where: Mapping[str, str | Sequence[str]] | str
    shared: Mapping[str, int | float | Decimal | str]
    prefer: Mapping[str, str | Sequence[str]] | str
    image: str
    cells: int
    phases: Sequence[Mapping[str, Any]]
    profile: str
    book: str
    margin: float | Decimal | str
    members: Sequence[Mapping[str, Any]]
    constraints: Sequence[Mapping[str, Any]]
    strategy: str
    annotations: Mapping[str, Any]
    priority: int
    preemptible: bool
    reschedule: bool
    wait: float | str
    duration: float | str
    max_runtime: float | str
    ttl: float | str


class AsyncClient(
    AsyncLedgerCalls,
    AsyncQueueCalls,
    AsyncEventCalls,
    AsyncMoveCalls,
    AsyncPolicyCalls,
    AsyncBundleCalls,
    AsyncProfileCalls,
    AsyncJobCalls,
):
    """A client for asyncio. Use it in `async with`, or call `close`.

    `url` is one URL, several joined by commas, or a list; it defaults to RINGYARD_URL, then to the address of
    `ringyard up`. `token` defaults to RINGYARD_TOKEN. A call is repeated, on the URLs in turn, for at most
    `timeout` seconds; then it raises `Unavailable`.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        token: str | None = None,
        timeout: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._transport = Transport(read_settings(url, token, timeout))

    async def submit(
        self, request: Mapping[str, Any] | None = None, /, *, dry_run: bool = False, **fields: Unpack[RequestFields]
    ) -> Request:
        """Place a request, given as the API's document, as keywords, or as both. Raises `Refused`."""
        body = _with_id({**(request or {}), **fields})
        if dry_run:
            answer = await self._transport.call("POST", "requests", query={"dry_run": "true"}, body=body)
            return replace(read_reply(Request, answer.unwrap()), uid=None)  # A plan is no holder of the id.
        return await self._place(body, after_lost_send=False)

    async def submit_batch(self, requests: Iterable[Mapping[str, Any]]) -> list[Request | RingyardError]:
        """Place up to 1,000 requests, each on its own. Returns, in order, each request or its error."""
        bodies = [_with_id(request) for request in requests]
        with _naming(bodies):
            whole = await self._transport.call("POST", "batch", body={"requests": bodies})
        results = read_reply(Batch, whole.unwrap()).results
        answers = [Answer(result.status, result.body, whole.after_lost_send) for result in results]
        return await asyncio.gather(*map(self._finish_batch_entry, bodies, answers))

    async def release(self, request: Request | str, /, *, tenant: str | None = None, uid: str | None = None) -> None:
        """Release a request, or an id. Releasing what is absent is not an error."""
        if isinstance(request, Request):
            if request.uid is None:
                raise ValueError("a dry run holds nothing, so it cannot be released")
            await self._delete_request(request.id, request.tenant, request.uid)
            return
        if uid is None:
            # Without a uid, a repeat of the release could free the id's next holder.
            holder = await self._transport.call("GET", "requests", request, query={"tenant": tenant})
            uid = None if holder.status == 404 else read_reply(Request, holder.unwrap()).uid
        await self._delete_request(request, tenant, uid)

    async def get_request(self, id: str, /, *, tenant: str | None = None) -> Request:
        """One request."""
        return await self._fetch(Request, "GET", "requests", id, query={"tenant": tenant})

    def list_requests(self, *, state: str | None = None, tenant: str | None = None) -> AsyncIterator[Request]:
        """The requests of one tenant, or of all that the caller may see, in no particular order."""
        return self._list(Request, "requests", {"state": state, "tenant": tenant})

    async def plan(self, request: Mapping[str, Any] | None = None, /, **fields: Unpack[RequestFields]) -> Plan:
        """Where a request would go, and which wishes that meets. It holds nothing. Raises `Refused`."""
        return await self._fetch(Plan, "POST", "plan", body={**(request or {}), **fields})

    async def explain(
        self,
        request: Mapping[str, Any] | Request | str | None = None,
        /,
        *,
        host: str | None = None,
        budget: float | None = None,
        **fields: Unpack[RequestFields],
    ) -> Explanation:
        """Why a request fits or does not, and what would help; or, for a stored one or its id, where it is.

        `host` adds the verdict on that host. `budget` is the seconds that the cluster may search for.
        """
        query = {"host": host, "budget": _seconds(budget)}
        if not isinstance(request, Request | str):
            return await self._fetch(Explanation, "POST", "explain", query=query, body={**(request or {}), **fields})
        if fields.keys() - {"tenant"}:
            raise ValueError("a stored request is explained as it stands; of its fields, give only `tenant`")
        id, tenant = (request, fields.get("tenant")) if isinstance(request, str) else (request.id, request.tenant)
        return await self._fetch(Explanation, "GET", "requests", id, "explain", query={**query, "tenant": tenant})

    async def capacity(
        self,
        request: Mapping[str, Any] | None = None,
        /,
        *,
        budget: float | None = None,
        **fields: Unpack[RequestFields],
    ) -> Capacity:
        """How many more such requests fit, and what runs out first."""
        body = {**(request or {}), **fields}
        return await self._fetch(Capacity, "POST", "capacity", query={"budget": _seconds(budget)}, body=body)

    async def put_hosts(
        self, hosts: Iterable[Mapping[str, Any]], /, *, on_progress: Callable[[int], object] | None = None
    ) -> None:
        """Create hosts, or describe them anew.

        They go in calls of up to 5,000, and an invalid host refuses only its own call and those after it.
        `on_progress` is given the number of hosts that each call stored.
        """
        for chunk in wire.host_chunks(hosts):
            (await self._transport.call("POST", "hosts", body={"hosts": chunk})).unwrap()
            if on_progress:
                on_progress(len(chunk))

    async def get_host(self, name: str, /) -> Host:
        """One host."""
        return await self._fetch(Host, "GET", "hosts", name)

    def list_hosts(self, *, selector: str | None = None, state: str | None = None) -> AsyncIterator[Host]:
        """The hosts, in no particular order. `selector` is text such as `zone in (a,b),!spot`."""
        return self._list(Host, "hosts", {"selector": selector, "state": state})

    async def delete_host(self, name: str, /) -> None:
        """Remove a host that has no instances."""
        await self._delete("hosts", name)

    async def cordon(self, name: str, /) -> None:
        """Place nothing more on a host. Its instances stay."""
        (await self._transport.call("POST", "hosts", name, "cordon")).unwrap()

    async def uncordon(self, name: str, /) -> None:
        """Let a cordoned host take work again."""
        (await self._transport.call("POST", "hosts", name, "uncordon")).unwrap()

    async def put_pool(self, name: str, pool: Mapping[str, Any], /) -> None:
        """Create a pool, or describe it anew."""
        (await self._transport.call("PUT", "pools", name, body=pool)).unwrap()

    async def get_pool(self, name: str, /) -> Pool:
        """One pool."""
        return await self._fetch(Pool, "GET", "pools", name)

    def list_pools(self) -> AsyncIterator[Pool]:
        """Every pool, in no particular order."""
        return self._list(Pool, "pools", {})

    async def delete_pool(self, name: str, /) -> None:
        """Remove a pool that no instance draws on."""
        await self._delete("pools", name)

    async def get_cluster(self) -> Cluster:
        """The live replicas and the coordinator."""
        return await self._fetch(Cluster, "GET", "cluster")

    async def _place(self, body: Mapping[str, Any], *, after_lost_send: bool) -> Request:
        with _naming([body], after_lost_send):
            answer = await self._transport.call("POST", "requests", body=body)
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
        (await self._transport.call("DELETE", "requests", id, query={"tenant": tenant, "uid": uid})).unwrap()


def _seconds(seconds: float | None) -> str | None:
    return None if seconds is None else f"{seconds:f}s"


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
