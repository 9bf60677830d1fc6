"""POST /v1/apply: many config documents, changed in one transaction or not at all."""

import asyncio
from typing import Annotated, Any

import msgspec
from aiohttp import web

from ringyard.server.call import Call
from ringyard.server.config_routes import ConfigKind
from ringyard.server.decoding import Body, decode
from ringyard.server.fields import bounded, like
from ringyard.server.policy_routes import POLICIES
from ringyard.server.probe_routes import PROBES
from ringyard.server.profile_routes import PROFILES
from ringyard.server.replies import reply
from ringyard.server.route import Access, Route
from ringyard.server.views import View
from scheduler.config import Config, ConfigChange
from scheduler.errors import Invalid, TooLarge
from scheduler.names import check_name
from scheduler.policy import limits

_KINDS: tuple[ConfigKind[Any], ...] = (POLICIES, PROBES, PROFILES)
_ENTRIES = 500
_BYTES = 400 * 2**10  # With the longest names, it still fits one transaction.
_NAMED = bounded(required=["name"])


class BundleBody(Body, kw_only=True):
    """With `?delete=true`, only the names are read."""

    policies: list[Annotated[msgspec.Raw, like("PolicyBody"), _NAMED]] = []
    probes: list[Annotated[msgspec.Raw, like("ProbeBody"), _NAMED]] = []
    profiles: list[Annotated[msgspec.Raw, like("ProfileBody"), _NAMED]] = []


class _Named(msgspec.Struct):
    name: str


async def apply(call: Call) -> web.Response:
    dry_run, delete = call.flag("dry_run"), call.flag("delete")
    changes = await _changes(call, decode(await call.body(), BundleBody), delete)
    if (size := sum(len(msgspec.msgpack.encode(change.body)) for change in changes)) > _BYTES:
        raise TooLarge(f"the bundle's entries take {size} bytes; the limit is {_BYTES}")
    added = {change.name for change in changes if change.kind == POLICIES.kind and change.body}
    if added and (count := len(added.union(POLICIES.of(await call.replica.config.current())))) > limits.POLICIES:
        raise TooLarge(f"the bundle would make {count} policies; the limit is {limits.POLICIES}")
    before = await call.replica.config.change(changes, dry_run=dry_run)
    views = [_view(change, before) for change in changes]
    call.notes = tuple(
        f"{each['action']} {each['kind']} {each['name']}" for each in views if each["action"] != "unchanged"
    )
    return reply({"changes": views})


async def _changes(call: Call, body: BundleBody, delete: bool) -> list[ConfigChange]:
    entries = [(kind, index, entry) for kind in _KINDS for index, entry in enumerate(getattr(body, kind.plural))]
    if len(entries) > _ENTRIES:
        raise TooLarge(f"the bundle has {len(entries)} entries; the limit is {_ENTRIES}")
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


def _view(change: ConfigChange, config: Config) -> View:
    kind = next(kind for kind in _KINDS if kind.kind == change.kind)
    old, new = kind.of(config).get(change.name), change.body
    before, after = (None if each is None else kind.view(change.name, each) for each in (old, new))
    if config.has(change.kind, change.name):  # Even if it is unreadable, and so has no `before`.
        action = "deleted" if new is None else "unchanged" if before == after else "changed"
    else:
        action = "unchanged" if new is None else "created"
    return {"kind": change.kind, "name": change.name, "action": action, "before": before, "after": after}


ROUTES = (Route("POST", "/v1/apply", apply, Access.ADMINISTER, ("dry_run", "delete")),)
