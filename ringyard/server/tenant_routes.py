"""The handlers of tenants."""

from collections.abc import Mapping
from decimal import Decimal

from aiohttp import web

from coordinator.leader.tenant_reports import TenantStanding
from ringyard.api import tenants as api
from ringyard.api.decoding import decode, whole
from ringyard.api.replies import json_of
from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind
from ringyard.server.host_parser import parse_where
from ringyard.server.replies import reply
from ringyard.server.route import RouteTable
from ringyard.server.views import View
from scheduler.model import limits
from scheduler.model.amounts import WHOLE, Amounts, from_thousandths, parse_amounts, parse_duration, to_numbers, to_text
from scheduler.model.config import TENANT, Config, HostClass, Tenant, tenant_in
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.names import check_name, shown
from scheduler.model.selectors import selector_form, selector_text
from scheduler.model.tenants import CLASSES, by_resource, tenant_tree

ROUTES = RouteTable()


def parse_tenant(name: str, data: bytes) -> Tenant:
    body = decode(data, api.TenantBody)
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    is_number = isinstance(body.weight, int | Decimal) and not isinstance(body.weight, bool)
    if not (is_number and 0 < body.weight <= api.HEAVIEST and body.weight * WHOLE % 1 == 0):
        raise Invalid(f"weight: must be a number from 0.001 to {api.HEAVIEST}, exact to a thousandth")
    if not 0 <= body.max_priority <= limits.PRIORITY:
        raise Invalid(f"max_priority: must be from 0 to {limits.PRIORITY}")
    quota, guarantee = _parse_limits(body, "")
    return Tenant(
        quota,
        int(body.weight * WHOLE),
        whole(body.max_priority, "max_priority"),
        "" if body.parent is None else check_name(body.parent, "parent"),
        guarantee,
        _parse_classes(body.classes),
        0.0 if body.min_runtime is None else parse_duration(body.min_runtime, "min_runtime"),
    )


def _parse_limits(body: api.TenantBody | api.HostClassBody, prefix: str) -> tuple[Amounts, Amounts]:
    quota, guarantee = parse_amounts(body.quota, f"{prefix}quota"), parse_amounts(body.guarantee, f"{prefix}guarantee")
    for resource, amount in guarantee.items():
        if amount > quota.get(resource, amount):
            asked, cap = to_text(resource, amount), to_text(resource, quota[resource])
            raise Invalid(f"{prefix}guarantee.{resource}: {asked} is more than the quota of {cap}")
    return quota, guarantee


def _parse_classes(bodies: list[api.HostClassBody]) -> tuple[HostClass, ...]:
    if len(bodies) > CLASSES:
        raise TooLarge(f"classes: {len(bodies)} classes; the limit is {CLASSES}")
    classes: list[HostClass] = []
    for index, body in enumerate(bodies):
        field = f"classes[{index}]"
        each = HostClass(parse_where(body.where, f"{field}.where"), *_parse_limits(body, f"{field}."))
        if not each.where:
            raise Invalid(f"{field}.where: it is empty; the tenant's own quota and guarantee are for all hosts")
        if any(each.where == earlier.where for earlier in classes):
            raise Invalid(f"{field}.where: an earlier class has the same selector")
        if not (each.quota or each.guarantee):
            raise Invalid(f"{field}: give a quota or a guarantee")
        classes.append(each)
    return tuple(classes)


def tenant_view(name: str, tenant: Tenant) -> View:
    view = json_of(api.Tenant)(
        name=name,
        quota=to_numbers(tenant.quota),
        weight=from_thousandths(tenant.weight),
        max_priority=tenant.max_priority,
    )
    classes = [
        json_of(api.HostClass)(
            where=selector_form(each.where), quota=to_numbers(each.quota), guarantee=to_numbers(each.guarantee)
        )
        for each in tenant.classes
    ]
    more = {"parent": tenant.parent, "guarantee": to_numbers(tenant.guarantee), "classes": classes}
    return view | {field: value for field, value in (more | {"min_runtime": tenant.min_runtime}).items() if value}


TENANTS = ConfigKind(TENANT, "tenants", Tenant, parse_tenant, tenant_view)


@ROUTES.serve(api.LIST_TENANTS)
async def list_tenants(call: Call) -> web.Response:
    cursor, limit = call.page
    config = await call.replica.config.current()
    after = check_name(cursor, "cursor") if cursor else ""
    names = [name for name in TENANTS.of(config) if name > after and call.caller.tenant in (None, name)]
    items = await _with_use(call, config, names[:limit])
    unreadable = {} if call.caller.tenant else TENANTS.unreadable_view(config)
    return reply({"items": items, "next": names[limit - 1] if len(names) > limit else None, **unreadable})


@ROUTES.serve(api.GET_TENANT)
async def get_tenant(call: Call) -> web.Response:
    """Any name is a tenant. One that was never described has no quota, and the weight 1."""
    name = call.name("name")
    call.caller.require_tenant(name)
    TENANTS.require_readable(config := await call.replica.config.current(), name)
    (view,) = await _with_use(call, config, [name])
    return reply(view)


async def _with_use(call: Call, config: Config, names: list[str]) -> list[View]:
    standings, guaranteed, views = await call.replica.tenants.standings(names), tenant_tree(config).guaranteed, []
    for name in names:
        tenant, standing = tenant_in(config, name), standings[name]
        view = tenant_view(name, tenant) | _use_view(tenant, standing, guaranteed, "")
        for each, own in zip(tenant.classes, view.get("classes", ()), strict=True):
            own |= _use_view(each, standing, guaranteed, selector_text(each.where))
        views.append(view | ({"past_use": to_numbers(standing.past_use)} if standing.past_use else {}))
    return views


def _use_view(terms: Tenant | HostClass, standing: TenantStanding, guaranteed: Mapping[str, int], where: str) -> View:
    used, in_force = by_resource(standing.used, where), by_resource(standing.guarantee, where)
    excess = {name: used.get(name, 0) - in_force.get(name, 0) for name in by_resource(guaranteed, where)}
    more = {"guarantee_in_force": in_force, "borrowed": {name: amount for name, amount in excess.items() if amount > 0}}
    view = {"used": to_numbers(dict.fromkeys((*terms.quota, *terms.guarantee), 0) | used)}
    return view | {field: to_numbers(amounts) for field, amounts in more.items() if amounts}


ROUTES.add(api.PUT_TENANT, TENANTS.put)
ROUTES.add(api.DELETE_TENANT, TENANTS.delete)
