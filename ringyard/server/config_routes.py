"""The handlers that all config documents share, and those of profiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
from aiohttp import web

from coordinator.profiles import learning
from coordinator.profiles.learning import PROFILE_KIND, Learned, NamedProfile, TaskRun, UsageSample
from ringyard.api import profiles as profiles_api
from ringyard.api.decoding import decode
from ringyard.api.profiles import SAMPLES, PhaseBody, ProfileBody, ReportBody
from ringyard.api.replies import json_of
from ringyard.api.roles import Access
from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.request_parser import parse_phases
from ringyard.server.route import RouteTable
from ringyard.server.views import View, phase_view
from scheduler.model import limits
from scheduler.model.amounts import (
    Amounts,
    above_zero,
    parse_duration,
    parse_measured,
    to_numbers,
)
from scheduler.model.config import Config, ConfigChange
from scheduler.model.errors import Invalid, NotFound, PolicyFailed, TooLarge
from scheduler.model.names import check_key, check_name, did_you_mean, shown
from scheduler.model.requests import Phase

ROUTES = RouteTable()
T = TypeVar("T", bound=msgspec.Struct)

_RUN_CHARS = 600
_SAMPLES_PER_WEIGHT = 100


def url_for(call: Call, url: str) -> str:
    """A stored URL as the caller may see it. Its query may hold a key, so only admins get that."""
    address, _, query = url.partition("?")
    return f"{address}?[hidden]" if query and not call.caller.may(Access.ADMINISTER) else url


@dataclass(frozen=True)
class ConfigKind(Generic[T]):
    """The handlers for one kind of config document."""

    kind: str
    plural: str
    record: type[T]
    parse: Callable[[str, bytes], T]
    """From a name and a JSON body."""
    view: Callable[[str, T], View]

    async def page(self, call: Call) -> web.Response:
        cursor, limit = call.page
        config = await call.replica.config.current()
        after, documents = check_name(cursor, "cursor") if cursor else "", self.of(config)
        names = [name for name in documents if name > after]
        items = [self.view(name, documents[name]) for name in names[:limit]]
        page = {"items": items, "next": names[limit - 1] if len(names) > limit else None}
        return reply({**page, **self.unreadable_view(config)})

    async def get(self, call: Call) -> web.Response:
        return reply(self.view(call.name("name"), await self.stored(call)))

    async def stored(self, call: Call) -> T:
        """The document that the path names."""
        name, config = call.name("name"), await call.replica.config.current()
        self._require_stored(config, name)
        self.require_readable(config, name)
        return self.of(config)[name]

    async def put(self, call: Call) -> web.Response:
        name = call.name("name")
        document = self.parse(name, await call.body())
        before = await call.replica.config.change([ConfigChange(self.kind, name, document)])
        return reply(self.view(name, document), 200 if before.has(self.kind, name) else 201)

    async def delete(self, call: Call) -> web.Response:
        name = call.name("name")
        self._require_stored(await call.replica.config.change([ConfigChange(self.kind, name, None)]), name)
        return web.Response(status=204)

    def of(self, config: Config) -> Mapping[str, T]:
        return config.of(self.kind, self.record)

    def unreadable_view(self, config: Config) -> View:
        """The part of a page that names the documents which it cannot show."""
        causes = config.unreadable(self.kind, self.record)
        return {"unreadable": causes} if causes else {}

    def require_readable(self, config: Config, name: str) -> None:
        if cause := config.unreadable(self.kind, self.record).get(name):
            raise PolicyFailed(f"the {self.kind} {name} is broken: {cause}; replace or delete it", reasons={})

    def _require_stored(self, config: Config, name: str) -> None:
        if not config.has(self.kind, name):
            raise NotFound(f"there is no {self.kind} {name}{did_you_mean(name, self.of(config))}")


def parse_profile(name: str, data: bytes) -> NamedProfile:
    body = decode(data, ProfileBody)
    if body.name not in (None, name):
        raise Invalid(f"name: the body says {shown(body.name)}, but the path says {name}")
    phases = parse_phases([PhaseBody()] if body.phases is None else body.phases, body.resources, body.shared, "")
    if not any(phase.resources or phase.shared for phase in phases):
        raise Invalid("resources: a profile needs at least one amount above 0")
    return NamedProfile(phases)


def parse_report(body: ReportBody) -> TaskRun:
    if not body.samples:
        raise Invalid("samples: the list is empty")
    if len(body.samples) > SAMPLES:
        raise TooLarge(f"samples: {len(body.samples)} samples; the limit is {SAMPLES} in a report")
    samples = [
        UsageSample(parse_duration(sample.at, f"samples[{index}].at"), _measured(sample.used, f"samples[{index}].used"))
        for index, sample in enumerate(body.samples)
    ]
    if not any(sample.used for sample in samples):
        raise Invalid("samples: none of them names a resource")
    return learning.summarise(check_key(body.run, "run", _RUN_CHARS), _measured(body.asked, "asked"), samples)


def profile_view(name: str, profile: NamedProfile) -> dict[str, Any]:
    phases = [phase_view(phase, Phase({})) for phase in profile.phases]
    return {"name": name, **phases[0]} if len(phases) == 1 else {"name": name, "phases": phases}


def learned_view(profile: Learned) -> dict[str, Any]:
    uses = profile.uses
    asked = above_zero({resource: use.asked for resource, use in uses.items()})
    return json_of(profiles_api.Usage)(
        name=profile.name,
        tenant=profile.tenant,
        runs=profile.runs,
        ready=profile.runs >= learning.LEAST_RUNS,
        asked=to_numbers(asked),
        mean=to_numbers({resource: use.mean for resource, use in uses.items()}),
        usual=to_numbers({resource: use.usual for resource, use in uses.items()}),
        peak=to_numbers({resource: use.peak for resource, use in uses.items()}),
        booked=to_numbers(asked | learning.booking(profile, asked)),
    )


def _measured(values: dict[str, Any], field: str) -> Amounts:
    if len(values) > limits.RESOURCES:
        raise TooLarge(f"{field}: {len(values)} resources; the limit is {limits.RESOURCES}")
    return {
        check_key(name, field, limits.RESOURCE_NAME_CHARS): parse_measured(name, value, f"{field}.{name}")
        for name, value in values.items()
    }


PROFILES = ConfigKind(PROFILE_KIND, "profiles", NamedProfile, parse_profile, profile_view)


@ROUTES.serve(profiles_api.REPORT_USAGE)
async def report_usage(call: Call, body: ReportBody) -> web.Response:
    call.weigh(len(body.samples) // _SAMPLES_PER_WEIGHT)
    await call.replica.profiles.learned.report(call.tenant, call.name("name"), parse_report(body))
    return web.Response(status=204)


@ROUTES.serve(profiles_api.GET_USAGE)
async def get_usage(call: Call) -> web.Response:
    return reply(learned_view(await call.replica.profiles.learned.get(call.tenant, call.name("name"))))


@ROUTES.serve(profiles_api.LIST_USAGE)
async def list_usage(call: Call) -> web.Response:
    page = await call.replica.profiles.learned.page(*call.page, call.option("tenant"))
    return reply({"items": [learned_view(profile) for profile in page.items], "next": page.next})


@ROUTES.serve(profiles_api.FORGET_USAGE)
async def forget_usage(call: Call) -> web.Response:
    await call.replica.profiles.learned.forget(call.tenant, call.name("name"))
    return web.Response(status=204)


ROUTES.add(profiles_api.LIST_PROFILES, PROFILES.page)
ROUTES.add(profiles_api.GET_PROFILE, PROFILES.get)
ROUTES.add(profiles_api.PUT_PROFILE, PROFILES.put)
ROUTES.add(profiles_api.DELETE_PROFILE, PROFILES.delete)
