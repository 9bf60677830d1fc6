"""A cluster that the user deployed, and the user's commands as its faults.

Every write of the workload passes one guard. It notes what the run adds, so that this can be removed, and it ends the
run before anything else is changed.
"""

import asyncio
import contextlib
import os
import signal
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from pathlib import Path
from random import Random
from subprocess import DEVNULL
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, urlencode, urlsplit

import aiohttp
from yarl import URL

from chaos.history import Recorder
from chaos.lab.schedule import FaultOutcome
from chaos.lab.target import Target, eventually, open_session, without_items
from chaos.workload import Reply
from ring.errors import Fault
from ringyard import ApiError, RingyardError
from ringyard.cli.output import some_of
from ringyard.client.loopback import OwnerCheckingConnector, ServerOwner
from ringyard.client.settings import Settings
from ringyard.client.transport import Transport
from ringyard.local.errors import LaunchFailed
from scheduler.model.errors import Invalid

_RULES = "reservations", "policies", "tenants", "pools"
"""The config that can bind the workload's requests."""
_CONFIG = (*_RULES, "probes", "profiles")
_IN_ORDER_OF_REMOVAL = "requests", "hosts", *_CONFIG, "usage", "readings"
_COMMAND_SECONDS = 300.0
_READY_SECONDS = 15.0
_REMOVAL_PASSES = 10


class LeftBehind(Exception):
    """The cluster still has some of what the run added."""


class Item(NamedTuple):
    """Something that a cluster holds. Only requests and learned usage have a tenant."""

    collection: str
    name: str
    tenant: str = ""

    def __str__(self) -> str:
        return "/".join(filter(None, (self.collection, self.tenant, self.name)))


def written_by(method: str, path: str, body: Any) -> tuple[list[Item], bool]:
    """What a call changes, and whether it can create that."""
    url = urlsplit(path)
    query = dict(parse_qsl(url.query))
    if method == "GET" or "dry_run" in query:
        return [], False
    match url.path.split("/")[2:]:
        case ["requests"]:
            return [Item("requests", body["id"], body.get("tenant", "default"))], True
        case ["requests", id, *_]:
            return [Item("requests", id, query.get("tenant", "default"))], False
        case ["hosts"]:
            return [Item("hosts", host["name"]) for host in body["hosts"]], True
        case ["profiles", name, "usage"]:
            return [Item("usage", name, query.get("tenant", "default"))], method == "POST"
        case ["metrics", "site"]:
            return [Item("readings", name) for name in body["values"]], True
        case ["metrics", "hosts", name]:
            return [Item("hosts", name)], False
        case ["ledger", "changes"] | ["defrag"]:  # They only read, or plan.
            return [], False
        case [collection, name, *action] if collection in _IN_ORDER_OF_REMOVAL:
            return [Item(collection, name)], method == "PUT" and not action
    raise ValueError(f"it is not known what {method} {path} changes")


def _listed(collection: str, document: dict[str, Any]) -> Item:
    return Item(collection, document.get("id") or document["name"], document.get("tenant", ""))


async def _list(transport: Transport, collection: str) -> list[Item]:
    if collection == "readings":
        return [Item(collection, name) for name in (await transport.call("GET", "state")).unwrap()["site"]]
    items, cursor = [], None
    while True:
        page = (await transport.call("GET", collection, query={"limit": 1000, "cursor": cursor})).unwrap()
        items += [_listed(collection, each) for each in page["items"]]
        items += [Item(collection, name) for name in page.get("unreadable", ())]
        if (cursor := page["next"]) is None:
            return items


@dataclass(frozen=True)
class InitialState:
    """A cluster as it was before the run."""

    settings: Settings
    replica_urls: list[str]
    items: frozenset[Item]
    history_since: str | None
    """The cluster's time; None if it keeps no history."""

    @property
    def rules(self) -> str:
        return some_of(str(item) for item in self.items if item.collection in _RULES)


async def read_initial_state(settings: Settings) -> InitialState:
    """Only reads. Raises `Invalid` for a cluster that is in use."""
    transport = Transport(settings)
    try:
        (await transport.call("GET", "ledger")).unwrap()  # It takes an admin's token, as the workload does.
        for collection in "hosts", "requests":
            if found := await _list(transport, collection):
                raise Invalid(
                    f"--url: the cluster has {collection} ({some_of(item.name for item in found)}). "
                    "Chaos runs only on one without hosts or requests. Nothing was changed"
                )
        items = [item for collection in _IN_ORDER_OF_REMOVAL for item in await _list(transport, collection)]
        replicas = (await transport.call("GET", "cluster")).unwrap()["replicas"]
        return InitialState(
            settings, [each["url"] for each in replicas], frozenset(items), await _history_time(transport)
        )
    finally:
        await transport.close()


async def _history_time(transport: Transport) -> str | None:
    """A time after the end of every earlier request."""
    seen: set[str] = set()

    async def advanced() -> bool:
        page = (await transport.call("GET", "history", query={"limit": 1})).unwrap()
        seen.update(filter(None, [page["coverage"]["recorded_until"]]))
        return len(seen) > 1

    try:
        if not await eventually(advanced, _READY_SECONDS):
            raise Fault("the cluster's history is not being recorded; `ringyard doctor` says why")
    except ApiError as error:
        if error.code == "not_found":
            return None
        raise
    return max(seen, key=datetime.fromisoformat)


class Staging(Target):
    def __init__(self, before: InitialState, folder: Path, http: aiohttp.ClientSession, recorder: Recorder) -> None:
        super().__init__(http, recorder, len(before.replica_urls))
        self._urls = {f"url{number}": url for number, url in enumerate(before.settings.urls, 1)}
        self.members = list(self._urls)
        self.added: set[Item] = set()
        """Noted before it is sent, since a call without a reply may land."""
        self._before = before
        self._folder = folder

    def url(self, member: str) -> str:
        return self._urls[member]

    def own_address(self) -> str:
        """A replica's, as its peers reach it."""
        url = URL(self._before.replica_urls[0])
        return f"{url.host_subcomponent}:{url.port}"

    async def is_healthy(self) -> bool:
        """Listing hosts needs every shard, so it fails while a dead one that no URL names is still in the ring."""
        listed = await self.probe(self.members[0], "/v1/hosts?limit=1000")
        return (
            bool(listed and listed[0] == 200) and await self._in_one_ring() and len(self.ownership.hosts) >= self.size
        )

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        self._guard(method, path, body)
        collection = urlsplit(path).path.removeprefix("/v1/")
        if collection in ("history", "accounting"):  # Earlier runs used the same ids.
            path += ("&" if "?" in path else "?") + urlencode({"since": self._before.history_since})
        reply = await super().call(replica, method, path, body)
        if collection in _CONFIG:
            return without_items(reply, lambda item: Item(collection, item["name"]) in self._before.items)
        if method == "GET" and collection in ("requests", "hosts") and reply and reply[0] == 200:
            for each in reply[1]["items"]:  # The workload can reason only about what it added.
                self._check_is_added(_listed(collection, each))
        return reply

    def _guard(self, method: str, path: str, body: Any) -> None:
        items, creates = written_by(method, path, body)
        for item in items:
            if item in self._before.items:
                raise Invalid(f"--url: the cluster has {item}, and the workload needs that name. It was not changed")
            if not creates:
                self._check_is_added(item)
        self.added.update(items)

    def _check_is_added(self, item: Item) -> None:
        if item not in self.added:
            raise Invalid(f"--url: somebody else has added {item} during the run. It was not changed")

    async def run_command(self, command: str, random: Random) -> FaultOutcome:
        """An interrupted run lets the command finish, since it may have a fault to undo."""
        replica = random.choice(sorted(self.ownership.hosts))
        chosen = {"CHAOS_REPLICA": replica, "CHAOS_COORDINATOR": self.ownership.coordinator}
        log_path = self._folder / "commands.log"
        with log_path.open("ab") as log:
            process = await asyncio.create_subprocess_shell(
                command, stdin=DEVNULL, stdout=log, stderr=log, env=os.environ | chosen, start_new_session=True
            )
        status = await _uninterrupted(asyncio.create_task(_exit_status(process)))
        if status != 0:
            cause = f"it was killed after {_COMMAND_SECONDS:g} s" if status is None else f"exit status {status}"
            return FaultOutcome(command, False, f"{cause} (see {log_path})")
        return FaultOutcome(command, True, f"given {replica}")

    async def remove_added(self) -> None:
        """Until two passes in a row find nothing, since a call that was cut off may still land."""
        transport, clean_passes = Transport(self._before.settings), 0
        try:
            for _ in range(_REMOVAL_PASSES):
                clean_passes = 0 if await self._remove_once(transport) else clean_passes + 1
                if clean_passes == 2:
                    return
                await asyncio.sleep(0.5)
            cause = "some of it is in use, or keeps coming back"
        except RingyardError as error:
            cause = str(error)
        finally:
            await transport.close()
        (file := self._folder / "left-behind.txt").write_text("".join(f"{item}\n" for item in sorted(self.added)))
        raise LeftBehind(f"cannot remove what the run added: {cause}. {file} lists what may be left")

    async def _remove_once(self, transport: Transport) -> bool:
        """Returns whether it found anything. What is refused, such as a parent before its child, is found again."""
        found = False
        for collection in _IN_ORDER_OF_REMOVAL:
            for item in self.added.intersection(await _list(transport, collection)):
                found, query = True, {"tenant": item.tenant or None}
                if collection == "readings":
                    await transport.call("PUT", "metrics", "site", body={"values": {item.name: None}})
                elif collection == "usage":
                    await transport.call("DELETE", "profiles", item.name, "usage", query=query)
                else:
                    await transport.call("DELETE", collection, item.name, query=query)
        return found


async def _exit_status(process: asyncio.subprocess.Process) -> int | None:
    with contextlib.suppress(TimeoutError):
        return await asyncio.wait_for(process.wait(), _COMMAND_SECONDS)
    os.killpg(process.pid, signal.SIGKILL)
    await process.wait()
    return None


async def _uninterrupted(task: asyncio.Task[Any]) -> Any:
    """A cancellation takes effect only once the task has ended."""
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise


@contextlib.asynccontextmanager
async def using_staging(before: InitialState, folder: Path, recorder: Recorder) -> AsyncIterator[Staging]:
    connector = partial(OwnerCheckingConnector, ServerOwner(), ssl=before.settings.tls or True)
    async with open_session(connector, before.settings.token) as http:
        staging = Staging(before, folder, http, recorder)
        if not await eventually(staging.is_healthy, _READY_SECONDS):
            raise LaunchFailed("not every URL leads to a ready replica of one cluster; `ringyard doctor` says why")
        try:
            yield staging
        finally:
            await _uninterrupted(asyncio.create_task(staging.remove_added()))
