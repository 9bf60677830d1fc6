"""The simulated cluster, as the workload and the faults reach it."""

import asyncio
import functools
from random import Random
from typing import Any

from chaos.simulation.climate import Climate
from chaos.simulation.machine import Machine
from chaos.simulation.network import Network
from chaos.simulation.store import Ensemble
from chaos.simulation.tree import Tree
from chaos.simulation.wire import Delay
from chaos.workload import Reply
from ring import codec, journal
from ring.hashring import Ring, RingRecord
from ring.membership import RING
from ring.store import Create
from scheduler.records import BUCKETS, HOSTS, bucket_path, skeleton

_VNODES = 16  # With the usual 256, hashing would be a third of a run's work.
_POLL_SECONDS = 0.05
_START_SECONDS = 60.0
_HOST_BUCKETS = [bucket_path(HOSTS, bucket) for bucket in range(BUCKETS)]


class SimulatedCluster:
    def __init__(self, climate: Climate, random: Random) -> None:
        def delay(usual: float) -> Delay:
            return Delay(random, usual, climate.straggle_chance)

        self.climate = climate
        tree = Tree() if climate.empty_store else _laid_out().copy()
        self.ensemble = Ensemble(random, delay(climate.store_delay_seconds), tree)
        self.network = Network(delay(climate.link_delay_seconds), 1.5 * climate.session_seconds)
        self.machines: dict[str, Machine] = {}
        """The latest of each name, dead or alive."""
        self._random = random
        self._client_delay = delay(climate.client_delay_seconds)

    def start(self, name: str | None = None) -> Machine:
        name = name or f"r{len(self.machines) + 1}"
        random, find = Random(self._random.getrandbits(64)), self.machines.__getitem__
        self.machines[name] = Machine(name, self.climate, random, self.ensemble, self.network, find)
        return self.machines[name]

    async def form(self) -> None:
        """Start the replicas, and wait for their ring. If it never forms, the workload's calls will show that."""
        machines = [self.start() for _ in range(self.climate.replicas)]
        for _ in range(int(_START_SECONDS / _POLL_SECONDS)):
            await asyncio.sleep(_POLL_SECONDS)
            if all(each.replica.ready for each in machines):
                return

    @property
    def alive(self) -> list[Machine]:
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
