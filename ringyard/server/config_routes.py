"""The four routes that every kind of config document has."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from aiohttp import web

from ringyard.server.call import Call
from ringyard.server.replies import reply
from ringyard.server.route import PAGE, Access, Route
from ringyard.server.views import View
from scheduler.config import Config, ConfigChange
from scheduler.errors import NotFound, PolicyFailed
from scheduler.names import check_name
from scheduler.spelling import did_you_mean

T = TypeVar("T", bound=msgspec.Struct)


def url_for(call: Call, url: str) -> str:
    """A stored URL as the caller may see it. Its query may hold a key, so only admins get that."""
    address, _, query = url.partition("?")
    return f"{address}?[hidden]" if query and not call.caller.may(Access.ADMINISTER) else url


@dataclass(frozen=True)
class ConfigKind(Generic[T]):
    kind: str
    plural: str
    record: type[T]
    parse: Callable[[str, bytes], T]
    """From a name and a JSON body."""
    view: Callable[[str, T], View]
    readers: Access = Access.READ_CLUSTER

    def routes(self) -> tuple[Route, ...]:
        one = f"/v1/{self.plural}/{{name}}"
        return (
            Route("GET", f"/v1/{self.plural}", self.page, self.readers, PAGE),
            Route("GET", one, self.get, self.readers),
            Route("PUT", one, self.put, Access.ADMINISTER),
            Route("DELETE", one, self.delete, Access.ADMINISTER),
        )

    async def page(self, call: Call) -> web.Response:
        cursor, limit = call.page
        config = await call.replica.config.current()
        after, documents = check_name(cursor, "cursor") if cursor else "", self.of(config)
        names = [name for name in documents if name > after]
        items = [self.view(name, documents[name]) for name in names[:limit]]
        page = {"items": items, "next": names[limit - 1] if len(names) > limit else None}
        return reply({**page, **self.unreadable_view(config)})

    async def get(self, call: Call) -> web.Response:
        name, config = call.name("name"), await call.replica.config.current()
        self._require_stored(config, name)
        self.require_readable(config, name)
        return reply(self.view(name, self.of(config)[name]))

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
