"""One HTTP call as a handler sees it, and the bounded read of its body.

The limits on a body's size apply both as it is sent and as it is expanded.
"""

import zlib
from dataclasses import dataclass

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from coordinator.replica import Replica
from ringyard.api.endpoints import DEFAULT_PAGE_ITEMS
from ringyard.api.roles import ANYONE, Access, Caller, Forbidden
from ringyard.server.access.gates import Gate
from ringyard.server.admission import Permit
from ringyard.server.replies import WrongMediaType
from ringyard.server.request_parser import parse_request
from scheduler.model import limits
from scheduler.model.config import tenant_in
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import DEFAULT_TENANT, check_name, shown
from scheduler.model.requests import RequestSpec, request_key

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


async def read_body(request: web.BaseRequest, ticket: Permit) -> bytes:
    try:
        if request.content.is_eof():
            body = request.content.read_nowait()
            _check_size(len(body))
            ticket.hold_bytes(len(body))
        else:
            body = await _await_body(request, ticket)
    except (web.RequestPayloadError, HttpProcessingError, ConnectionError):
        raise Invalid("the body cannot be read: it is cut short, or its chunks are malformed") from None
    encoding = request.headers.get(hdrs.CONTENT_ENCODING)
    if encoding is not None:
        body = _expand(body, encoding.lower(), ticket)
    ticket.enter_with(body)
    return body


async def _await_body(request: web.BaseRequest, ticket: Permit) -> bytes:
    _check_size(request.content_length or 0)
    ticket.step_out()
    body = bytearray()
    while chunk := await request.content.readany():
        _check_size(len(body) + len(chunk))
        ticket.hold_bytes(len(chunk))
        body += chunk
    return bytes(body)


def _expand(packed: bytes, encoding: str, ticket: Permit) -> bytes:
    if encoding == "identity":
        return packed
    if encoding not in ("gzip", "deflate"):
        raise WrongMediaType(f"Content-Encoding: {shown(encoding)} is not accepted; send gzip, deflate or none")
    stream = zlib.decompressobj(_GZIP_OR_ZLIB)
    try:
        body = stream.decompress(packed, limits.BODY_BYTES + 1)
    except zlib.error:
        body = b""
    _check_size(len(body))
    if not stream.eof or stream.unused_data:
        raise Invalid(f"the body cannot be read: it is not one whole {encoding} stream")
    ticket.hold_bytes(len(body))
    return body


def _check_size(size: int) -> None:
    if size > limits.BODY_BYTES:
        raise TooLarge(f"the body is larger than the limit of {limits.BODY_BYTES} bytes")


_ITEMS_PER_WEIGHT = 10
_INSTANCES_PER_WEIGHT = 100
_FLAGS = {"true": True, "1": True, "": True, "false": False, "0": False}


@dataclass(slots=True)
class Call:
    """One HTTP call, as a route's handler sees it."""

    http: web.Request
    replica: Replica
    caller: Caller = ANYONE
    ticket: Permit | None = None
    """None for a call that did not come over a socket, as in a simulation."""
    content: bytes | None = None
    """The body, if it came with the head."""
    notes: tuple[str, ...] = ()
    """For the log of changes: what the path does not say. Checked names and counts only."""
    gate: Gate | None = None

    def identify_again(self) -> None:
        """For a call that waits or streams: raises if its token has been revoked or changed meanwhile."""
        if self.gate and self.caller.name and self.gate.identify(self.http) != self.caller:
            raise Forbidden("the token's rights have changed during the call")

    def is_open(self) -> bool:
        transport = self.http.transport
        return transport is not None and not transport.is_closing()

    async def body(self) -> bytes:
        """Can be read once."""
        if self.content is not None:
            return self.content
        return await (read_body(self.http, self.ticket) if self.ticket else self.http.read())

    def weigh(self, weight: int) -> None:
        """Count this call as so much more work, until it ends."""
        if self.ticket:
            self.ticket.add_weight(weight)

    async def request_spec(self, data: bytes | msgspec.Raw) -> RequestSpec:
        """A request of this caller's."""
        spec = parse_request(data, self.replica.context.world.token, self.tenant)
        self.caller.require_tenant(spec.tenant)
        if self.option("tenant") not in (None, spec.tenant):
            raise Invalid(f"tenant: the body says {spec.tenant}, but the query says {self.tenant}")
        self.weigh(1 + spec.instances // _INSTANCES_PER_WEIGHT)
        await self.require_priority(spec.priority)
        return spec

    async def require_priority(self, priority: int) -> None:
        """A token that is bound to a tenant may give no more than that tenant's `max_priority`."""
        name = self.caller.tenant
        if name is None or priority <= 0:
            return
        highest = tenant_in(await self.replica.config.current(), name).max_priority
        if priority > highest:
            raise Forbidden(
                f"priority: the tenant {name} may give at most {highest}, not {priority}; "
                f"an admin can raise that with `ringyard tenant {name} --max-priority {priority}`"
            )

    @property
    def key(self) -> str:
        """Of the request in the path."""
        return request_key(self.tenant, self.name("id"))

    async def uid_to_reshape(self) -> str | None:
        """The holder of the id that this caller may resize or move. A job that moves is run again, on another host."""
        uid = self.option("uid")
        if self.caller.may(Access.EXECUTE):
            return uid
        record = await self.replica.reads.request(self.tenant, self.name("id"))
        if record.spec.executes:
            self.caller.require_execution()
        return uid or record.uid  # So that a later holder, which may execute, is not touched.

    def name(self, part: str) -> str:
        """A name in the path."""
        return check_name(self.http.match_info[part], part)

    def option(self, name: str) -> str | None:
        """A name in the query. For a caller who is bound to a tenant, `tenant` is always that one."""
        if name == "tenant" and self.caller.tenant is not None:
            return self.caller.tenant
        value = self.http.query.get(name)
        return None if value is None else check_name(value, name)

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        value = self.http.query.get(name) or None
        if value is not None and value not in choices:
            raise Invalid(f"{name}: must be one of {', '.join(choices)}")
        return value

    def flag(self, name: str) -> bool:
        value = self.http.query.get(name, "false").lower()
        if value not in _FLAGS:
            raise Invalid(f"{name}: {shown(value)} is neither true nor false")
        return _FLAGS[value]

    @property
    def tenant(self) -> str:
        return self.option("tenant") or DEFAULT_TENANT

    @property
    def page(self) -> tuple[str | None, int]:
        """The cursor and the limit."""
        limit = self.http.query.get("limit", str(DEFAULT_PAGE_ITEMS))
        if not (limit.isascii() and limit.isdigit() and len(limit) < 10 and 1 <= int(limit) <= limits.PAGE_ITEMS):
            raise Invalid(f"limit: {shown(limit)} is not a whole number from 1 to {limits.PAGE_ITEMS}")
        self.weigh(int(limit) // _ITEMS_PER_WEIGHT)
        return self.http.query.get("cursor"), int(limit)
