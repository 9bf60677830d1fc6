"""The server's main function: it runs replicas, and what runs beside them, until a signal ends them."""

import asyncio
import contextlib
import gc
import logging
import math
import os
import resource
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from coordinator.history.service import HistorySettings
from coordinator.queue.reservations import ReservationPolicy
from coordinator.replica import Replica, Tuning
from ring.errors import Fault
from ring.link import LinkSecret
from ring.sqlite import SqliteDatabase, open_database
from ring.store import Store
from ring.tasks import Tasks, gather_all
from ring.websocket import WebSockets
from ring.world import World
from ring.zookeeper import ZooKeeperStore
from ringyard.managed.plugins import ManagedPlugins, PluginSettings
from ringyard.probes.runner import ProbeRunner
from ringyard.probes.transport import Secrets, open_session
from ringyard.server.access import change_log
from ringyard.server.admission import Admission
from ringyard.server.app import FrontDoor
from ringyard.server.connections import Connections, Patience
from ringyard.server.leader_tasks import LeaderTasks
from ringyard.server.metrics import logs
from ringyard.server.plugin_calls import PluginCalls
from ringyard.server.quick_lane.connections import QuickConnections
from ringyard.server.quick_lane.lane import QuickLane
from ringyard.server.routes import ROUTES
from ringyard.server.security import Security
from ringyard.server.settings import Settings, ZooKeeperAddress

_LEASE_SHARE = 2 / 3
"""A client pings at every third of its session, so ZooKeeper may end one this soon after a pause began."""
_LEAST_LEASE_SECONDS = 1.0


async def run_sidecars(replica: Replica, settings: Settings) -> None:
    """Until cancelled."""
    lease = math.inf  # On the embedded store, a replica that is paused keeps its leader state.
    if isinstance(settings.store_address(), ZooKeeperAddress):
        lease = max(_LEASE_SHARE * settings.session_timeout, _LEAST_LEASE_SECONDS)
    async with open_session() as session:
        leader_tasks = LeaderTasks(replica)
        probes = ProbeRunner(replica, leader_tasks, session, Secrets(settings.secrets_dir, settings.secret_env))
        plugins = ManagedPlugins(replica, leader_tasks, PluginSettings(settings.plugins_dir, lease))
        await gather_all([leader_tasks.run(probes.leader_task, plugins.leader_task), PluginCalls(replica).run()])


log = logging.getLogger(__name__)

_DRAIN_SECONDS = 5.0
_POLL_SECONDS = 0.02
_COMPLAIN_SECONDS = 5.0
_LEAST_HEARTBEAT_SECONDS = 2.0
_BACKLOG = 1024
_HANDSHAKE_SECONDS = 10.0
_OPEN_FILES = 65_536
_YOUNG_OBJECTS = 20_000  # At Python's default of 700, the collector runs several times in one transaction.


def serve(
    *settings: Settings,
    on_ready: Callable[[], Awaitable[None]] | None = None,
    log_level: str = "INFO",
    log_format: str = "text",
    log_requests: bool = False,
) -> None:
    """Block until SIGTERM or SIGINT. `on_ready` is awaited once all the replicas are ready, and in one ring."""
    logs.configure(log_level, log_format, log_requests)
    logging.getLogger("kazoo").setLevel(logging.ERROR)  # It warns at every attempt to reconnect.
    if any(each.tokens for each in settings):
        change_log.log.setLevel(logging.INFO)
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
    uvloop.run(_serve(settings, on_ready))


async def _serve(settings: Sequence[Settings], on_ready: Callable[[], Awaitable[None]] | None) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with contextlib.AsyncExitStack() as stack:
        folders = dict.fromkeys(folder for each in settings if isinstance(folder := each.store_address(), Path))
        databases = {folder: stack.enter_context(open_database(folder)) for folder in folders}
        history = stack.enter_context(_history(settings[0]))
        running = dict([await stack.enter_async_context(_running(each, databases, history)) for each in settings])

        async def announce() -> None:
            await _until_ready(list(running))
            if on_ready:
                await on_ready()
            await stop.wait()

        mine = [asyncio.create_task(announce()), asyncio.create_task(stop.wait())]
        done, _ = await asyncio.wait([*mine, *running.values()], return_when=asyncio.FIRST_COMPLETED)
        for task in mine:
            task.cancel()
        for task in done:
            task.result()


@contextlib.contextmanager
def _history(settings: Settings) -> Iterator[HistorySettings | None]:
    """The replicas of one process share it."""
    if not settings.history:
        yield None
        return
    from coordinator.history.database import HistoryDatabase  # SQLAlchemy takes a while to load.

    with contextlib.closing(HistoryDatabase.at(settings.history)) as database:
        yield HistorySettings(database, settings.history_retention)


def _store(settings: Settings, security: Security, databases: dict[Path, SqliteDatabase]) -> Store:
    address = settings.store_address()
    if isinstance(address, Path):
        return databases[address].client()
    return ZooKeeperStore(
        address.servers, address.root, settings.session_timeout, security.zookeeper_credentials, security.zookeeper_tls
    )


@contextlib.asynccontextmanager
async def _running(
    settings: Settings, databases: dict[Path, SqliteDatabase], history: HistorySettings | None
) -> AsyncIterator[tuple[Replica, asyncio.Task[None]]]:
    security, chores = Security(settings), Tasks()
    store = _store(settings, security, databases)
    # A restarted peer may keep its name and change its address.
    connector = aiohttp.TCPConnector(limit=0, ssl=security.peer_tls or True, use_dns_cache=False)
    async with aiohttp.ClientSession(connector=connector) as session:
        heartbeat = max(settings.session_timeout, _LEAST_HEARTBEAT_SECONDS)
        sockets = WebSockets(settings.replica_name, session, heartbeat, LinkSecret(store))
        tuning = Tuning(
            name_wait_seconds=2 * settings.session_timeout + 10,
            solve_seconds=settings.solve_budget,
            starving_seconds=settings.starving_after,
            reserving=ReservationPolicy(settings.reservation_depth),
            history=history,
            usage_half_life_seconds=settings.usage_half_life,
        )
        world = World(monotonic=time.monotonic)
        replica = Replica(settings.replica_name, settings.url, store, sockets.dial, world, tuning)
        admission = Admission(settings.max_in_flight)
        door = FrontDoor(replica, sockets, security.gate, admission)
        runner = web.AppRunner(door.application(), shutdown_timeout=0.1)
        await runner.setup()
        assert runner.server
        lane = QuickLane(ROUTES, door.answer)
        connections = QuickConnections(runner.server, lane, admission, Patience(connections=_room_for_connections()))
        try:
            # Before joining: a replica that cannot listen must not take a slice.
            with contextlib.closing(await _listen(connections, settings, security)):
                chores.start(connections.patrol())
                chores.start(security.follow_files())
                task = asyncio.create_task(replica.run())
                sidecars = chores.start(run_sidecars(replica, settings))
                try:
                    yield replica, task
                finally:
                    await door.drain(_DRAIN_SECONDS)
                    for each in (sidecars, task):  # A plug-in ends before the successor can start its copy.
                        each.cancel()
                        await asyncio.gather(each, return_exceptions=True)
        finally:
            await chores.cancel()
            await runner.cleanup()
            await lane.close()


def _room_for_connections() -> int:
    """Clients get half of the file descriptors at most, so that the store and the peers can always be reached."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
            soft = wanted
    return Patience.connections if soft == resource.RLIM_INFINITY else min(Patience.connections, soft // 2)


async def _listen(connections: Connections, settings: Settings, security: Security) -> asyncio.Server:
    try:
        listener = await asyncio.get_running_loop().create_server(
            connections,
            settings.host,
            settings.port,
            backlog=_BACKLOG,
            ssl=security.listener_tls,
            ssl_handshake_timeout=_HANDSHAKE_SECONDS if security.listener_tls else None,
        )
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise Fault(f"cannot listen on {settings.host}:{settings.port}: {cause}") from None
    log.info("%s: listening on %s", settings.replica_name, settings.url)
    return listener


async def _until_ready(replicas: Sequence[Replica]) -> None:
    contexts = [replica.context for replica in replicas]
    complain_at = contexts[0].world.now() + _COMPLAIN_SECONDS
    while not all(each.ready and each.context.link.reaches(other.name) for each in replicas for other in contexts):
        await asyncio.sleep(_POLL_SECONDS)
        store = contexts[0].store
        if contexts[0].world.now() > complain_at and store.session is None and not store.failure:
            log.warning("still waiting for ZooKeeper; check --store, its TLS, and that the servers have a quorum")
            complain_at += 6 * _COMPLAIN_SECONDS
