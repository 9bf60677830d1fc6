"""The client's calls for the queue, leases, resizing and tenants."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from decimal import Decimal

from ringyard.client.core import AsyncCore
from ringyard.client.replies import Amount, Document, Request, read_reply
from ringyard.client.threads import BlockingCore, blocking, iterating

Amounts = Mapping[str, int | float | Decimal | str]


@dataclass(frozen=True, kw_only=True, slots=True)
class Tenant(Document):
    """A tenant's caps, its weight in the queue, its highest priority, and what its placed requests hold."""

    name: str
    quota: dict[str, Amount] = field(default_factory=dict)
    weight: Amount = 1
    max_priority: int = 0
    used: dict[str, Amount] = field(default_factory=dict)


class AsyncQueueCalls(AsyncCore):
    def list_queue(self, *, tenant: str | None = None) -> AsyncIterator[Request]:
        """The pending requests, in the order in which they are served."""
        return self._list(Request, "queue", {"tenant": tenant})

    async def renew(self, request: Request | str, /, *, tenant: str | None = None, uid: str | None = None) -> Request:
        """Restart a lease. For a request that has ended, it raises `ApiError` with the code `not_placed`."""
        return await self._amend(request, "renew", tenant, uid, None)

    async def resize(
        self,
        request: Request | str,
        /,
        resources: Amounts,
        *,
        member: str | None = None,
        tenant: str | None = None,
        uid: str | None = None,
    ) -> Request:
        """Change the named resources of a member's instances, where they stand; 0 drops one. Raises `Refused`."""
        return await self._amend(request, "resize", tenant, uid, {"member": member, "resources": resources})

    async def put_tenant(
        self, name: str, /, *, quota: Amounts | None = None, weight: float | Decimal = 1, max_priority: int = 0
    ) -> None:
        """Describe a tenant anew. A lower quota evicts nothing."""
        body = {"quota": quota or {}, "weight": weight, "max_priority": max_priority}
        (await self._transport.call("PUT", "tenants", name, body=body)).unwrap()

    async def get_tenant(self, name: str, /) -> Tenant:
        """One tenant, described or not."""
        return await self._fetch(Tenant, "GET", "tenants", name)

    def list_tenants(self) -> AsyncIterator[Tenant]:
        """The tenants that have been described."""
        return self._list(Tenant, "tenants", {})

    async def delete_tenant(self, name: str, /) -> None:
        """Drop all that was set for a tenant. Its requests stay."""
        await self._delete("tenants", name)

    async def _amend(
        self, request: Request | str, verb: str, tenant: str | None, uid: str | None, body: object
    ) -> Request:
        if isinstance(request, Request):
            tenant, uid, request = request.tenant, request.uid, request.id
        answer = await self._transport.call(
            "POST", "requests", request, verb, query={"tenant": tenant, "uid": uid}, body=body
        )
        return read_reply(Request, answer.unwrap())


class QueueCalls(BlockingCore):
    list_queue = iterating(AsyncQueueCalls.list_queue)
    renew = blocking(AsyncQueueCalls.renew)
    resize = blocking(AsyncQueueCalls.resize)
    put_tenant = blocking(AsyncQueueCalls.put_tenant)
    get_tenant = blocking(AsyncQueueCalls.get_tenant)
    list_tenants = iterating(AsyncQueueCalls.list_tenants)
    delete_tenant = blocking(AsyncQueueCalls.delete_tenant)
