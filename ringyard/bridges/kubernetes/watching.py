"""Follow one kind of object: list it in pages, then watch from that version, and list again when that is too old."""

import asyncio
import time
from collections.abc import Callable
from typing import Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

from ringyard.bridges.kubernetes.api import Api, Status
from ringyard.bridges.kubernetes.objects import Object, Part
from ringyard.bridges.trouble import PlatformError, Trouble

Kind = TypeVar("Kind", bound=Object)

_PAGE_ITEMS = "500"
_WATCH_SECONDS = "60"  # Below the timeout for reads, so that silence means a dead connection.
_GONE = 410


class _Position(Part, frozen=True):
    resource_version: str = ""
    next_page: str = msgspec.field(default="", name="continue")


class _Page(Struct):
    metadata: _Position
    items: list[Raw]


class _Change(Struct):
    type: str
    object: Raw


class Watch(Generic[Kind]):
    def __init__(
        self,
        api: Api,
        path: str,
        kind: type[Kind],
        put: Callable[[str, Kind | None], None],
        wake: Callable[[], None],
    ) -> None:
        self._api, self._path, self._put, self._wake = api, path, put, wake
        self._plural = path.rpartition("/")[2]
        self._decoder = msgspec.json.Decoder(kind)
        self._known: set[str] = set()
        self._version = ""
        self.current = False
        """False while changes may be passing unseen."""

    async def run(self, trouble: Trouble) -> None:
        while True:
            began = time.monotonic()
            try:
                if not self._version:
                    await self._list()
                await self._watch(trouble)
                pause = 0.0
            except PlatformError as error:
                self.current, self._version = False, ""
                pause = 0.0 if error.status == _GONE else trouble.failed(self._plural, error)
            await asyncio.sleep(max(pause, began + 0.5 - time.monotonic()))

    async def _list(self) -> None:
        """Without a version in the query the list is current, so what it lacks has really gone."""
        listed: dict[str, Kind] = {}
        query = {"limit": _PAGE_ITEMS}
        while True:
            async with self._api.open("GET", self._path, query=query) as response:
                page = msgspec.json.decode(await response.read(), type=_Page)
                listed |= {item.key: item for item in map(self._decoder.decode, page.items)}
            if not page.metadata.next_page:
                break
            query["continue"] = page.metadata.next_page
        for key in [*self._known - listed.keys(), *listed]:
            self._put(key, listed.get(key))
        self._known, self._version = set(listed), page.metadata.resource_version

    async def _watch(self, trouble: Trouble) -> None:
        query = {"watch": "1", "allowWatchBookmarks": "true", "timeoutSeconds": _WATCH_SECONDS}
        async with self._api.open("GET", self._path, query=query | {"resourceVersion": self._version}) as response:
            trouble.passed(self._plural)
            self.current, rest = True, b""
            self._wake()
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in filter(None, lines):
                    self._apply(msgspec.json.decode(line, type=_Change))
                self._wake()

    def _apply(self, change: _Change) -> None:
        if change.type == "ERROR":
            status = msgspec.json.decode(change.object, type=Status)
            raise PlatformError(f"Kubernetes ended the watch of {self._plural}: {status.message}", status.code)
        if change.type == "BOOKMARK":
            self._version = msgspec.json.decode(change.object, type=Object).metadata.resource_version
            return
        item = self._decoder.decode(change.object)
        key, self._version = item.key, item.metadata.resource_version
        if change.type == "DELETED":
            self._known.discard(key)
            self._put(key, None)
        else:
            self._known.add(key)
            self._put(key, item)


def into(objects: dict[str, Kind]) -> Callable[[str, Kind | None], None]:
    def put(key: str, item: Kind | None) -> None:
        if item:
            objects[key] = item
        else:
            objects.pop(key, None)

    return put
