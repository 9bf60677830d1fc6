"""The handlers of policies, probes, readings and bundles, with the parser of policies."""

import asyncio
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from msgspec import structs

from ring.errors import Fault
from ring.hashring import Ring
from ringyard.api import policies as policies_api
from ringyard.api.decoding import decode, join, whole
from ringyard.api.policies import HIGHEST_PRIORITY, BundleBody, PolicyBody, ReadingsBody, StateBody
from ringyard.api.replies import json_of
from ringyard.api.roles import Unauthenticated
from ringyard.probes.runner import STATUSES, LastRun, ProbeNames
from ringyard.probes.schema import KIND, Probe, ProbeBody, probe_from
from ringyard.server.call import Call
from ringyard.server.config_routes import PROFILES, ConfigKind, url_for
from ringyard.server.replies import NO_CONTENT, BareReply, reply
from ringyard.server.route import Handler, Lane, RouteTable
from ringyard.server.views import View, host_view
from scheduler.model.amounts import parse_duration
from scheduler.model.config import Config, ConfigChange
from scheduler.model.errors import Invalid, TooLarge
from scheduler.model.hosts import Host
from scheduler.model.names import check_name, check_text, shown
from scheduler.policy import documents
from scheduler.policy.compiling import Role, check_rule
from scheduler.policy.documents import POLICY, Policy
from scheduler.shard.slice import read_hosts

ROUTES = RouteTable()
DEFAULT_TTL_SECONDS = 60.0

_NO_TIMEOUT = "none"
_KINDS = ("filter", "score", "gate", "url", "command")
_RULES: tuple[Role, ...] = ("when", "filter", "score", "gate")
_ONLY_FOR = {
    "open_after": ("gate",),
    "close_after": ("gate",),
    "wake_rate": ("gate",),
    "timeout": ("url", "command"),
    "on_error": ("url", "command"),
}
_MOST_WORDS = 64
_STATUS_SECONDS = 3.0
_BUNDLE_ENTRIES = 500
_BUNDLE_BYTES = 400 * 2**10  # With the longest names, it still fits one transaction.
_HOSTS_PER_WEIGHT = 10


def policy_of(body: PolicyBody, name: str, field: str = "") -> Policy:
    if body.name not in (None, name):
        raise Invalid(f"{join(field, 'name')}: the body says {shown(body.name)}, but the path says {name}")
    kinds = [kind for kind in _KINDS if getattr(body, kind) is not None]
    if len(kinds) != 1:
        has = f", not {' and '.join(kinds)}" if kinds else ""
        raise Invalid(f"{field or 'the body'}: a policy has one of filter, score, gate, url and command{has}")
    for option, owners in _ONLY_FOR.items():
        if getattr(body, option) is not None and kinds[0] not in owners:
            raise Invalid(f"{join(field, option)}: only a policy with a {' or a '.join(owners)} takes it")
    if not abs(body.priority) <= HIGHEST_PRIORITY:
        raise Invalid(f"{join(field, 'priority')}: must be within {HIGHEST_PRIORITY} of 0")
    if body.wake_rate is not None and not 0 < body.wake_rate <= HIGHEST_PRIORITY:
        raise Invalid(f"{join(field, 'wake_rate')}: must be a number of waiters per second, above 0")
    sources = {role: source for role in _RULES if (source := getattr(body, role)) is not None}
    rules = {role: check_rule(source, role, join(field, role)) for role, source in sources.items()}
    policy = Policy(
        priority=whole(body.priority, join(field, "priority")),
        when=body.when or "",
        filter=body.filter or "",
        score=body.score or "",
        gate=body.gate or "",
        open_after=_seconds(body.open_after, join(field, "open_after")),
        close_after=_seconds(body.close_after, join(field, "close_after")),
        wake_rate=body.wake_rate or 0.0,
        url="" if body.url is None else _url(body.url, join(field, "url")),
        command=() if body.command is None else _command(body.command, join(field, "command")),
        timeout=_timeout(body.timeout, join(field, "timeout")),
        on_error=body.on_error or "hold",
    )
    if policy.damped and rules["gate"].reads_request:
        raise Invalid(f"{join(field, 'gate')}: a damped gate is one for all requests; move `request` into `when`")
    return policy


def policy_form(policy: Policy) -> dict[str, object]:
    """A document that can be sent again."""
    form = {"priority": policy.priority} | {
        name: value
        for name in ("when", *_KINDS, "open_after", "close_after", "wake_rate")
        if (value := getattr(policy, name))
    }
    if policy.kind == "plugin":
        return {**form, "timeout": policy.timeout or _NO_TIMEOUT, "on_error": policy.on_error}
    return {**form}


def ttl_of(body: ReadingsBody) -> float:
    seconds = DEFAULT_TTL_SECONDS if body.ttl is None else parse_duration(body.ttl, "ttl")
    if not 0 < seconds <= documents.READING_SECONDS:
        raise Invalid("ttl: must be above 0 and at most 7d")
    return seconds


def _seconds(value: object, field: str) -> float:
    return 0.0 if value is None else parse_duration(value, field)


def _timeout(value: object, field: str) -> float | None:
    if value is None:
        return Policy().timeout
    if value == _NO_TIMEOUT:
        return None
    if not 0 < (seconds := parse_duration(value, field)) <= documents.PLUGIN_SECONDS:
        raise Invalid(f'{field}: must be above 0 and at most {documents.PLUGIN_SECONDS:g}s, or "{_NO_TIMEOUT}"')
    return seconds


def _url(url: str, field: str) -> str:
    check_text(url, field, documents.URL_CHARS)
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and " " not in url
    except ValueError:
        usable = False
    if not usable:
        raise Invalid(f"{field}: {shown(url)} is not an http or https URL")
    if parts.username is not None:
        raise Invalid(f"{field}: every reader of policies would see its user and password; leave them out")
    return url


def _command(command: str | list[str], field: str) -> tuple[str, ...]:
    words = [command] if isinstance(command, str) else command
    if not 0 < len(words) <= _MOST_WORDS or not words[0]:
        raise Invalid(f"{field}: give a program's name, or a list of it and up to {_MOST_WORDS - 1} arguments")
    return tuple(check_text(word, field, documents.URL_CHARS) for word in words)


def _parse_policy(name: str, body: bytes) -> Policy:
    return policy_of(decode(body, PolicyBody), name)


def _policy_view(name: str, policy: Policy) -> View:
    return {"name": name, **policy_form(policy)}


POLICIES = ConfigKind(POLICY, "policies", Policy, _parse_policy, _policy_view)


@ROUTES.serve(policies_api.LIST_POLICIES)
async def list_policies(call: Call) -> web.Response:
    return await (await _policies_with_status(call)).page(call)


@ROUTES.serve(policies_api.GET_POLICY)
async def get_policy(call: Call) -> web.Response:
    return await (await _policies_with_status(call)).get(call)


@ROUTES.serve(policies_api.PUT_POLICY)
async def put_policy(call: Call) -> web.Response:
    others = POLICIES.of(await call.replica.config.current()).keys() - {call.name("name")}

    def parse(name: str, body: bytes) -> Policy:
        call.replica.chain.plugins.vet(policy := _parse_policy(name, body))
        if len(others) >= documents.POLICIES:
            raise TooLarge(f"there are {len(others)} policies already; the limit is {documents.POLICIES}")
        return policy

    return await replace(POLICIES, parse=parse).put(call)


async def _policies_with_status(call: Call) -> ConfigKind[Policy]:
    chain = call.replica.chain
    await chain.readings.of_site()  # A replica that has just joined must have them before it judges a gate.

    def view(name: str, policy: Policy) -> View:
        status = chain.gate_status(name)
        policy = structs.replace(policy, url=url_for(call, policy.url))
        return _policy_view(name, policy) | ({"status": status} if status else {})

    return replace(POLICIES, view=view)


def _probe_view(name: str, probe: Probe) -> View:
    return {"name": name, **msgspec.to_builtins(probe)}


PROBES = ConfigKind(KIND, "probes", Probe, lambda name, body: probe_from(name, decode(body, ProbeBody)), _probe_view)


@ROUTES.serve(policies_api.LIST_PROBES)
async def list_probes(call: Call) -> web.Response:
    names = list(PROBES.of(await call.replica.config.current()))
    return await (await _probes_with_status(call, names)).page(call)


@ROUTES.serve(policies_api.GET_PROBE)
async def get_probe(call: Call) -> web.Response:
    return await (await _probes_with_status(call, [call.name("name")])).get(call)


async def _probes_with_status(call: Call, names: list[str]) -> ConfigKind[Probe]:
    context = call.replica.context
    try:
        async with asyncio.timeout(_STATUS_SECONDS):
            found = (await context.link.call(context.membership.ring.coordinator, STATUSES, ProbeNames(names))).by_name
    except (Fault, TimeoutError):
        found = {}

    def view(name: str, probe: Probe) -> View:
        if probe.http:  # No other source's URL has a query.
            probe = structs.replace(probe, http=structs.replace(probe.http, url=url_for(call, probe.http.url)))
        return {**_probe_view(name, probe), "status": _status_view(found.get(name))}

    return replace(PROBES, view=view)


def _status_view(status: LastRun | None) -> View:
    view: View = msgspec.to_builtins(status or LastRun("unknown"))
    if status and status.at is not None:
        return {**view, "at": datetime.fromtimestamp(status.at, UTC)}
    return view


_BUNDLED: tuple[ConfigKind[Any], ...] = (POLICIES, PROBES, PROFILES)


class _Named(msgspec.Struct):
    name: str


@ROUTES.serve(policies_api.APPLY)
async def apply(call: Call, body: BundleBody) -> web.Response:
    dry_run, delete = call.flag("dry_run"), call.flag("delete")
    changes = await _changes(call, body, delete)
    if (size := sum(len(msgspec.msgpack.encode(change.body)) for change in changes)) > _BUNDLE_BYTES:
        raise TooLarge(f"the bundle's entries take {size} bytes; the limit is {_BUNDLE_BYTES}")
    added = {change.name for change in changes if change.kind == POLICIES.kind and change.body}
    if added and (count := len(added.union(POLICIES.of(await call.replica.config.current())))) > documents.POLICIES:
        raise TooLarge(f"the bundle would make {count} policies; the limit is {documents.POLICIES}")
    before = await call.replica.config.change(changes, dry_run=dry_run)
    views = [_change_view(change, before) for change in changes]
    call.notes = tuple(
        f"{each['action']} {each['kind']} {each['name']}" for each in views if each["action"] != "unchanged"
    )
    return reply({"changes": views})


async def _changes(call: Call, body: BundleBody, delete: bool) -> list[ConfigChange]:
    entries = [(kind, index, entry) for kind in _BUNDLED for index, entry in enumerate(getattr(body, kind.plural))]
    if len(entries) > _BUNDLE_ENTRIES:
        raise TooLarge(f"the bundle has {len(entries)} entries; the limit is {_BUNDLE_ENTRIES}")
    changes: dict[tuple[str, str], ConfigChange] = {}
    for kind, index, entry in entries:
        label = f"{kind.plural}[{index}]"
        try:
            name = check_name(decode(entry, _Named).name, "name")
            label = f"{kind.kind} {name}"
            if (kind.kind, name) in changes:
                raise Invalid("the bundle has it twice")
            document = None if delete else kind.parse(name, bytes(entry))
            if kind is POLICIES and document is not None:
                call.replica.chain.plugins.vet(document)
        except (Invalid, TooLarge) as error:
            facts = {**error.facts, "entry": {"section": kind.plural, "index": index}}
            raise type(error)(f"{label}: {error.detail.removeprefix('the body: ')}", **facts) from None
        changes[kind.kind, name] = ConfigChange(kind.kind, name, document)
        await asyncio.sleep(0)  # Rules take a while to compile.
    return list(changes.values())


def _change_view(change: ConfigChange, config: Config) -> View:
    kind = next(kind for kind in _BUNDLED if kind.kind == change.kind)
    old, new = kind.of(config).get(change.name), change.body
    before, after = (None if each is None else kind.view(change.name, each) for each in (old, new))
    if config.has(change.kind, change.name):  # Even if it is unreadable, and so has no `before`.
        action = "deleted" if new is None else "unchanged" if before == after else "changed"
    else:
        action = "unchanged" if new is None else "created"
    return json_of(policies_api.Change)(kind=change.kind, name=change.name, action=action, before=before, after=after)


@ROUTES.serve(policies_api.PUT_HOST_READINGS, Lane.UNHURRIED)
async def report_host(call: Call, body: ReadingsBody) -> BareReply:
    return await _report(call, body, call.name("name"))


@ROUTES.serve(policies_api.PUT_SITE_READINGS)
async def report_site(call: Call, body: ReadingsBody) -> BareReply:
    return await _report(call, body, None)


@ROUTES.serve(policies_api.GET_STATE)
async def get_state(call: Call) -> web.Response:
    return await _state(call, [name for name in call.http.query.get("hosts", "").split(",") if name])


@ROUTES.serve(policies_api.QUERY_STATE)
async def post_state(call: Call, body: StateBody) -> web.Response:
    return await _state(call, body.hosts)


async def _report(call: Call, body: ReadingsBody, host: str | None) -> BareReply:
    await call.replica.chain.readings.report(host, body.values, ttl_of(body))
    return NO_CONTENT


async def _state(call: Call, asked: list[str]) -> web.Response:
    """Hosts that do not exist are left out: one may have been deleted since a plug-in was told of it."""
    if len(asked) > documents.HOSTS_IN_STATE:
        raise TooLarge(f"hosts: {len(asked)} hosts; the limit is {documents.HOSTS_IN_STATE} in a call")
    names = list(dict.fromkeys(check_name(name, "hosts") for name in asked))
    call.weigh(len(names) // _HOSTS_PER_WEIGHT)
    context, readings = call.replica.context, call.replica.chain.readings

    async def read(_ring: Ring) -> dict[str, Host]:
        await context.shard.barrier()
        return await read_hosts(context.store, names)

    hosts, metrics = await context.persist(read), await readings.of_hosts(names)
    views = [
        host_view(hosts[name], context.membership.ring) | {"metrics": metrics.get(name, {})}
        for name in names
        if name in hosts
    ]
    return reply({"hosts": views, "site": await readings.of_site()})


def _for_plugins(handler: Handler) -> Handler:
    """The secret in the path stands in for a token."""

    async def checked(call: Call) -> web.StreamResponse | BareReply:
        if not call.replica.chain.plugins.honours(call.http.match_info["secret"]):
            raise Unauthenticated("this state_url is unknown or has expired; use the one in the plug-in's latest call")
        if call.ticket:
            call.ticket.enter()
        return await handler(call)

    return checked


ROUTES.add(policies_api.DELETE_POLICY, POLICIES.delete)
ROUTES.add(policies_api.PUT_PROBE, PROBES.put)
ROUTES.add(policies_api.DELETE_PROBE, PROBES.delete)
ROUTES.add(policies_api.GET_PLUGIN_STATE, _for_plugins(get_state))
ROUTES.add(policies_api.QUERY_PLUGIN_STATE, _for_plugins(post_state))
