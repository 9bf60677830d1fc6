"""The routes under /v1/tenants: quotas, weights and highest priorities."""

from decimal import Decimal
from typing import Annotated, Any

from aiohttp import web

from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind
from ringyard.server.decoding import Body, decode, whole
from ringyard.server.fields import AmountMap, Name, bounded, whole_from
from ringyard.server.replies import reply
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.views import View
from scheduler import limits
from scheduler.amounts import WHOLE, from_thousandths, parse_amounts, to_numbers
from scheduler.errors import Invalid
from scheduler.names import check_name, shown
from scheduler.tenants import TENANT, Tenant, tenant_in

_HEAVIEST = 1_000_000


class TenantBody(Body):
    name: Name | None = None
    quota: AmountMap = {}
    """Caps the sum over its placed requests."""
    weight: Annotated[Any, bounded(type="number", minimum=0.001, maximum=_HEAVIEST)] = 1
    """Its share, among tenants that wait."""
    max_priority: Annotated[int | float, whole_from(0, limits.PRIORITY)] = 0
    """The highest `priority` that a token bound to it may give."""


def parse_tenant(name: str, data: bytes) -> Tenant:
    body = decode(data, TenantBody)
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    is_number = isinstance(body.weight, int | Decimal) and not isinstance(body.weight, bool)
    if not (is_number and 0 < body.weight <= _HEAVIEST and body.weight * WHOLE % 1 == 0):
        raise Invalid(f"weight: must be a number from 0.001 to {_HEAVIEST}, exact to a thousandth")
    if not 0 <= body.max_priority <= limits.PRIORITY:
        raise Invalid(f"max_priority: must be from 0 to {limits.PRIORITY}")
    return Tenant(
        parse_amounts(body.quota, "quota"), int(body.weight * WHOLE), whole(body.max_priority, "max_priority")
    )


def tenant_view(name: str, tenant: Tenant) -> View:
    return {
        "name": name,
        "quota": to_numbers(tenant.quota),
        "weight": from_thousandths(tenant.weight),
        "max_priority": tenant.max_priority,
    }


TENANTS = ConfigKind(TENANT, "tenants", Tenant, parse_tenant, tenant_view)


async def list_tenants(call: Call) -> web.Response:
    cursor, limit = call.page
    config = await call.replica.config.current()
    after, tenants = check_name(cursor, "cursor") if cursor else "", TENANTS.of(config)
    names = [name for name in tenants if name > after and call.caller.tenant in (None, name)]
    items = await _with_use(call, {name: tenants[name] for name in names[:limit]})
    unreadable = {} if call.caller.tenant else TENANTS.unreadable_view(config)
    return reply({"items": items, "next": names[limit - 1] if len(names) > limit else None, **unreadable})


async def get_tenant(call: Call) -> web.Response:
    """Any name is a tenant. One that was never described has no quota, and the weight 1."""
    name = call.name("name")
    call.caller.require_tenant(name)
    TENANTS.require_readable(config := await call.replica.config.current(), name)
    (view,) = await _with_use(call, {name: tenant_in(config, name)})
    return reply(view)


async def _with_use(call: Call, tenants: dict[str, Tenant]) -> list[View]:
    use = await call.replica.reports.use(list(tenants))
    return [
        tenant_view(name, tenant) | {"used": to_numbers(dict.fromkeys(tenant.quota, 0) | use[name])}
        for name, tenant in tenants.items()
    ]


ROUTES = (
    Route("GET", "/v1/tenants", list_tenants, Access.READ_REQUESTS, PAGE),
    Route("GET", "/v1/tenants/{name}", get_tenant, Access.READ_REQUESTS),
    Route("PUT", "/v1/tenants/{name}", TENANTS.put, Access.ADMINISTER),
    Route("DELETE", "/v1/tenants/{name}", TENANTS.delete, Access.ADMINISTER),
)
