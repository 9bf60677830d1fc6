"""The simulated cluster: its replica processes, their API, and the conditions of a run.

Calls reach the real route handlers without HTTP, so tokens, load limits and aiohttp are left out. Each seed has its own
conditions, so that no one mix hides a fault.
"""

import asyncio
import functools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from typing import Any, cast
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web

from chaos.simulation.database import SimulatedDatabase
from chaos.simulation.loop import VirtualLoop, VirtualProcess
from chaos.simulation.network import Delay, LinkEnd, Network
from chaos.simulation.store import Ensemble, Tree
from chaos.workload import Reply
from coordinator.events.entries import Cursor, Event, Filter, parse_cursor
from coordinator.replica import Replica, Tuning
from ring import codec, journal
from ring.errors import Fault, Unavailable
from ring.hashring import Ring, RingMember, RingRecord
from ring.link import Channel
from ring.membership import RING
from ring.store import Create
from ring.world import World
from ringyard.probes.runner import STATUSES, ProbeNames, Statuses
from ringyard.server.call import Call
from ringyard.server.event_routes import STREAM_SECONDS
from ringyard.server.replies import problem, problem_reply
from ringyard.server.route import Route
from ringyard.server.routes import ROUTES
from scheduler.model.records import BUCKETS, HOSTS, bucket_path, skeleton
from scheduler.solver.problem import Problem, Verdict
from scheduler.solver.worker import InlineRunner

log = logging.getLogger(__name__)

SHUTTING_DOWN: Reply = 503, problem(Unavailable("this replica is shutting down; use another"))
_TEMPLATES = [(route, route.path.split("/")) for route in ROUTES]


class Request:
    """The part of aiohttp's request, and of its transport, that handlers use."""

    def __init__(self, method: str, target: str, body: Any, is_closing: Callable[[], bool]) -> None:
        path, _, query = target.partition("?")
        self.route, self.match_info = _match(method, path)
        self.query = dict(parse_qsl(query)) if query else {}
        self.transport = self
        self.is_closing = is_closing
        self._body = b"" if body is None else msgspec.json.encode(body)

    async def read(self) -> bytes:
        return self._body


async def answer(replica: Replica, request: Request) -> Reply:
    try:
        response = await request.route.handler(Call(cast(web.Request, request), replica))
    except Fault as fault:
        response = problem_reply(fault)
    except Exception:
        log.exception("%s %s failed", request.route.method, request.route.path)
        response = problem_reply(Fault("the replica failed; its log has the cause"))
    body = cast(web.Response, response).body
    return response.status, msgspec.json.decode(body) if isinstance(body, bytes) else None


class Stream:
    """One reader of the event stream. It gets what the route would write, without the framing."""

    def __init__(self, target: str) -> None:
        self.reply: Reply | None = None
        self._after = dict(parse_qsl(target.partition("?")[2])).get("after")
        self._events: list[Any] = []
        self._open = True

    def hang_up(self) -> None:
        self._open = False

    async def run(self, replica: Replica) -> None:
        after = parse_cursor(self._after, "after") if self._after else None
        try:
            await replica.events.stream(after, Filter(), self._send, STREAM_SECONDS, lambda: self._open)
        except Fault as fault:
            self.reply = self.reply or (problem(fault)["status"], problem(fault))

    async def _send(self, events: list[Event], _cursor: Cursor) -> None:
        if self._open:
            self._events += msgspec.to_builtins(events)
            self.reply = 200, {"events": self._events}


@functools.lru_cache(maxsize=4096)
def _match(method: str, path: str) -> tuple[Route, dict[str, str]]:
    parts = path.split("/")
    for route, template in _TEMPLATES:
        if route.method == method and len(template) == len(parts):
            differing = [pair for pair in zip(template, parts, strict=True) if pair[0] != pair[1]]
            if all(wanted.startswith("{") for wanted, _ in differing):
                return route, {wanted.strip("{}"): part for wanted, part in differing}
    raise LookupError(f"there is no route {method} {path}")


@dataclass(frozen=True)
class Conditions:
    replicas: int = 3
    session_seconds: float = 2.0
    store_delay_seconds: float = 0.005
    link_delay_seconds: float = 0.005
    client_delay_seconds: float = 0.005
    straggle_chance: float = 0.0
    """That a message takes up to a hundred times as long."""
    follower_lag_seconds: float = 0.0
    gc_seconds: float = 1.0
    solve_seconds: float = 0.01
    empty_store: bool = False
    """Whether the replicas race to lay out the store, which takes as long as half a run."""
    database: SimulatedDatabase | None = None
    """For the history, if it is on."""


def draw_conditions(random: Random) -> Conditions:
    return Conditions(
        replicas=random.choice((1, 2, 2, 2, 3, 3, 3, 4)),
        session_seconds=random.choice((0.5, 1.0, 1.5)),
        store_delay_seconds=random.choice((0.001, 0.004, 0.012)),
        link_delay_seconds=random.choice((0.001, 0.006, 0.025)),
        client_delay_seconds=random.choice((0.001, 0.01)),
        straggle_chance=random.choice((0.0, 0.002, 0.01)),
        follower_lag_seconds=random.choice((0.0, 0.05, 0.4)),
        gc_seconds=random.choice((0.5, 2.0, 30.0)),
        solve_seconds=random.choice((0.001, 0.05)),
        empty_store=random.random() < 0.03,
    )


_FIRST_WALL_TIME = 1_800_000_000.0
_DIAL_SECONDS = 3.0
_REAL_SOLVE_SECONDS = 3600.0
_DRAIN_SECONDS, _DRAIN_POLL_SECONDS = 5.0, 0.05


class _Solver(InlineRunner):
    """Takes virtual time, and is given all the real time that it needs: no verdict may rest on the machine's speed."""

    def __init__(self, virtual_seconds: float) -> None:
        super().__init__(clock=lambda: 0.0)
        self._virtual_seconds = virtual_seconds

    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        await asyncio.sleep(min(seconds, self._virtual_seconds))
        with VirtualLoop.unwatched():
            return await super().solve(problem, _REAL_SOLVE_SECONDS, tenant)


async def _no_probes(_names: ProbeNames) -> Statuses:
    return Statuses({})


class SimulatedReplica:
    """One replica's process: the real `Replica`, wired to the simulated store and network."""

    def __init__(
        self,
        name: str,
        conditions: Conditions,
        random: Random,
        ensemble: Ensemble,
        network: Network,
        find: Callable[[str], "SimulatedReplica"],
    ) -> None:
        """`find` gives the latest machine of a name."""
        self.name = name
        self.process = VirtualProcess(name)
        self.store = ensemble.client(self.process, conditions.session_seconds)
        self.store.lag = random.choice((0.0, 1.0, 1.0)) * conditions.follower_lag_seconds
        self._network = network
        self._find = find
        self._clients: dict[asyncio.Future[Reply | None], None] = {}
        self._draining = False
        self.clock_error_seconds = 0.0
        loop = asyncio.get_running_loop()
        world = World(
            random,
            lambda: _FIRST_WALL_TIME + loop.time() + self.clock_error_seconds,
            key=functools.partial(Random(name).randbytes, 32),
        )
        tuning = Tuning(
            history=conditions.database.settings if conditions.database else None, gc_seconds=conditions.gc_seconds
        )
        self.replica = Replica(name, name, self.store, self._dial, world, tuning, _Solver(conditions.solve_seconds))
        self.replica.context.link.serve(STATUSES, _no_probes)
        self.process.on_change.append(network.review)
        self._running = self.process.start(self._run())

    @property
    def serving(self) -> bool:
        return self.process.alive and not (self.process.paused or self._draining)

    def receive(self, client: asyncio.Future[Reply | None], method: str, path: str, body: Any) -> None:
        """Take a call that has arrived. The client hangs up by cancelling its future."""
        if self.process.alive:
            self._clients[client] = None
            self.process.start(self._answer(client, method, path, body))
        elif not client.done():
            client.set_result(None)

    async def listen(self, path: str, seconds: float) -> Reply | None:
        if not self.process.alive or self._draining:
            return None
        stream = Stream(path)
        streaming = self.process.start(stream.run(self.replica))
        try:
            await asyncio.wait([streaming], timeout=seconds)
        finally:
            stream.hang_up()
        return stream.reply

    def kill(self) -> None:
        self.process.kill()
        for client in self._clients:
            if not client.done():
                client.set_result(None)

    async def terminate(self) -> None:
        """What SIGTERM does."""
        await asyncio.wait([self.process.start(self._shut_down())])
        self.kill()

    async def _run(self) -> None:
        try:
            await self.replica.run()
        except Exception:
            log.exception("%s stopped by itself", self.name)

    async def _shut_down(self) -> None:
        self._draining = True
        self.replica.events.close()
        self.replica.moves.heartbeats.close()
        for _ in range(int(_DRAIN_SECONDS / _DRAIN_POLL_SECONDS)):
            if not self._clients:
                break
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._running.cancel()
        await asyncio.wait([self._running])

    async def _answer(self, client: asyncio.Future[Reply | None], method: str, path: str, body: Any) -> None:
        try:
            request = Request(method, path, body, client.done)
            reply = SHUTTING_DOWN if self._draining else await answer(self.replica, request)
            if not client.done():
                client.set_result(reply)
        finally:
            del self._clients[client]

    async def _dial(self, member: RingMember) -> Channel:
        await asyncio.sleep(2 * self._network.delay())
        peer = self._find(member.name)
        if not self._network.passes(self.process, peer.process):
            await asyncio.sleep(_DIAL_SECONDS)
            raise ConnectionError("timed out")
        if not peer.process.alive or peer.replica.context.membership.seat != member:
            raise ConnectionError("refused")
        near, far = self._network.connect(self.process, peer.process)
        peer.process.start(peer._accept(far))
        return near

    async def _accept(self, end: LinkEnd) -> None:
        await self.replica.context.link.accept(end)
        await end.close()


_VNODES = 16  # With the usual 256, hashing would be a third of a run's work.
_POLL_SECONDS = 0.05
_START_SECONDS = 60.0
_HOST_BUCKETS = [bucket_path(HOSTS, bucket) for bucket in range(BUCKETS)]


class SimulatedCluster:
    """The simulated cluster, as the workload and the faults reach it."""

    def __init__(self, conditions: Conditions, random: Random) -> None:
        def delay(usual: float) -> Delay:
            return Delay(random, usual, conditions.straggle_chance)

        self.conditions = conditions
        tree = Tree() if conditions.empty_store else _laid_out().copy()
        self.ensemble = Ensemble(random, delay(conditions.store_delay_seconds), tree)
        self.network = Network(delay(conditions.link_delay_seconds), 1.5 * conditions.session_seconds)
        self.machines: dict[str, SimulatedReplica] = {}
        """The latest of each name, dead or alive."""
        self.clock_error_seconds = 0.0
        """Of every machine's wall clock but a wrong one."""
        self.clocks_went_back = False
        """At their last jump."""
        self._random = random
        self._client_delay = delay(conditions.client_delay_seconds)

    def start(self, name: str | None = None) -> SimulatedReplica:
        name = name or f"r{len(self.machines) + 1}"
        random, find = Random(self._random.getrandbits(64)), self.machines.__getitem__
        self.machines[name] = SimulatedReplica(name, self.conditions, random, self.ensemble, self.network, find)
        self.machines[name].clock_error_seconds = self.clock_error_seconds
        return self.machines[name]

    async def form(self) -> None:
        """Start the replicas, and wait for their ring. If it never forms, the workload's calls will show that."""
        machines = [self.start() for _ in range(self.conditions.replicas)]
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if all(each.replica.ready for each in machines):
                return

    @property
    def alive(self) -> list[SimulatedReplica]:
        return [machine for machine in self.machines.values() if machine.process.alive]

    def latest_ring(self) -> Ring:
        """The newest that any replica has seen."""
        rings = (machine.replica.context.membership.ring for machine in self.machines.values())
        return max(rings, key=lambda ring: ring.epoch)

    def host_names(self) -> list[str]:
        tree = self.ensemble.tree
        return [name for names in tree.children(_HOST_BUCKETS, len(tree.log)) for name in names]

    def replicas(self) -> list[str]:
        return [machine.name for machine in self.alive] or list(self.machines)

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        loop = asyncio.get_running_loop()
        client: asyncio.Future[Reply | None] = loop.create_future()
        # Not cancelled with the client: what it sent before it hung up still arrives.
        loop.call_later(self._client_delay(), self.machines[replica].receive, client, method, path, body)
        reply = await client
        await asyncio.sleep(self._client_delay())
        return reply

    async def listen(self, replica: str, path: str, seconds: float) -> Reply | None:
        await asyncio.sleep(self._client_delay())
        return await self.machines[replica].listen(path, seconds)

    def own_address(self) -> str:
        return "simulation.invalid:1"  # No probe runs here.


@functools.cache
def _laid_out() -> Tree:
    """The store of a cluster that has been started before, and never used."""
    nodes = {RING: codec.encode(RingRecord(vnodes=_VNODES)), journal.JOURNAL: b"", journal.segment(0): b""}
    tree = Tree()
    tree.commit([Create(path, data) for path, data in (nodes | skeleton()).items()], 0)
    return tree
