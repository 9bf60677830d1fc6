"""The routes under /v1/policies."""

from dataclasses import replace

from aiohttp import web
from msgspec import structs

from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind, url_for
from ringyard.server.decoding import decode
from ringyard.server.policy_schemas import PolicyBody, policy_form, policy_of
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.views import View
from scheduler.errors import TooLarge
from scheduler.policy import limits
from scheduler.policy.documents import POLICY, Policy


def _parse(name: str, body: bytes) -> Policy:
    return policy_of(decode(body, PolicyBody), name)


def _view(name: str, policy: Policy) -> View:
    return {"name": name, **policy_form(policy)}


POLICIES = ConfigKind(POLICY, "policies", Policy, _parse, _view)


async def list_policies(call: Call) -> web.Response:
    return await (await _with_status(call)).page(call)


async def get_policy(call: Call) -> web.Response:
    return await (await _with_status(call)).get(call)


async def put_policy(call: Call) -> web.Response:
    others = POLICIES.of(await call.replica.config.current()).keys() - {call.name("name")}

    def parse(name: str, body: bytes) -> Policy:
        call.replica.chain.plugins.vet(policy := _parse(name, body))
        if len(others) >= limits.POLICIES:
            raise TooLarge(f"there are {len(others)} policies already; the limit is {limits.POLICIES}")
        return policy

    return await replace(POLICIES, parse=parse).put(call)


async def _with_status(call: Call) -> ConfigKind[Policy]:
    chain = call.replica.chain
    await chain.readings.of_site()  # A replica that has just joined must have them before it judges a gate.

    def view(name: str, policy: Policy) -> View:
        status = chain.gate_status(name)
        policy = structs.replace(policy, url=url_for(call, policy.url))
        return _view(name, policy) | ({"status": status} if status else {})

    return replace(POLICIES, view=view)


ROUTES = (
    Route("GET", "/v1/policies", list_policies, Access.READ_CLUSTER, PAGE),
    Route("GET", "/v1/policies/{name}", get_policy, Access.READ_CLUSTER),
    Route("PUT", "/v1/policies/{name}", put_policy, Access.ADMINISTER),
    Route("DELETE", "/v1/policies/{name}", POLICIES.delete, Access.ADMINISTER),
)
