"""One replica's process, from its start to its end: the real `Replica`, wired to the simulated store and network."""

import asyncio
import logging
from collections.abc import Callable
from random import Random
from typing import Any

from chaos.simulation import api
from chaos.simulation.climate import Climate
from chaos.simulation.loop import Process
from chaos.simulation.network import End, Network
from chaos.simulation.store import Ensemble
from chaos.workload import Reply
from coordinator.replica import Replica, Tuning
from coordinator.solver.problem import Problem, Verdict
from coordinator.solver.worker import InlineRunner
from ring.hashring import Member
from ring.link import Channel
from ring.world import World
from ringyard.probes.status import STATUSES, Names, Statuses

log = logging.getLogger(__name__)

_FIRST_WALL_TIME = 1_800_000_000.0
_DIAL_SECONDS = 3.0
_REAL_SOLVE_SECONDS = 3600.0
_DRAIN_SECONDS, _DRAIN_POLL_SECONDS = 5.0, 0.05


class _Solver(InlineRunner):
    """Takes virtual time, and is given all the real time that it needs: no verdict may rest on the machine's speed."""

    def __init__(self, virtual_seconds: float) -> None:
        super().__init__(clock=lambda: 0.0)
        self._virtual_seconds = virtual_seconds

    async def solve(self, problem: Problem, seconds: float) -> Verdict:
        await asyncio.sleep(min(seconds, self._virtual_seconds))
        return await super().solve(problem, _REAL_SOLVE_SECONDS)


async def _no_probes(_names: Names) -> Statuses:
    return Statuses({})


class Machine:
    def __init__(
        self,
        name: str,
        climate: Climate,
        random: Random,
        ensemble: Ensemble,
        network: Network,
        find: Callable[[str], "Machine"],
    ) -> None:
        """`find` gives the latest machine of a name."""
        self.name = name
        self.process = Process(name)
        self.store = ensemble.client(self.process, climate.session_seconds)
        self.store.lag = random.choice((0.0, 1.0, 1.0)) * climate.follower_lag_seconds
        self._network = network
        self._find = find
        self._clients: dict[asyncio.Future[Reply | None], None] = {}
        self._draining = False
        self.clock_error_seconds = 0.0
        loop = asyncio.get_running_loop()
        world = World(random, lambda: _FIRST_WALL_TIME + loop.time() + self.clock_error_seconds)
        tuning = Tuning(janitor_seconds=climate.janitor_seconds)
        self.replica = Replica(name, name, self.store, self._dial, world, tuning, _Solver(climate.solve_seconds))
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
        stream = api.Stream(path)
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
        for _ in range(int(_DRAIN_SECONDS / _DRAIN_POLL_SECONDS)):
            if not self._clients:
                break
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        self._running.cancel()
        await asyncio.wait([self._running])

    async def _answer(self, client: asyncio.Future[Reply | None], method: str, path: str, body: Any) -> None:
        try:
            request = api.Request(method, path, body, client.done)
            reply = api.SHUTTING_DOWN if self._draining else await api.answer(self.replica, request)
            if not client.done():
                client.set_result(reply)
        finally:
            del self._clients[client]

    async def _dial(self, member: Member) -> Channel:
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

    async def _accept(self, end: End) -> None:
        await self.replica.context.link.accept(end)
        await end.close()
