"""A local cluster whose every inner connection passes the proxy. It touches only processes that it started."""

import asyncio
import contextlib
import itertools
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp

from chaos.history import UNPLANNED_EXIT, Fault, Ownership, Recorder
from chaos.lab.proxy import Proxy
from chaos.workload import Reply
from ringyard.local.cluster import LocalCluster
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, PortClaims, Process
from ringyard.local.zookeeper import ZooKeeperNode

SESSION_SECONDS = 2.0

_START_SECONDS = 120.0
_STOP_SECONDS = 15.0
_PROBE_SECONDS = 2.0
_POLL_SECONDS = 0.1
_WATCH_SECONDS = 0.25


async def eventually(reached: Callable[[], Awaitable[object]], seconds: float) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not await reached():
                await asyncio.sleep(_POLL_SECONDS)
            return True
    return False


def _parsed(text: str) -> Any:
    try:
        return json.loads(text) if text else None
    except ValueError:
        return text


class Testbed:
    """A `LocalCluster` and its proxy, as the workload and the faults reach them."""

    def __init__(self, cluster: LocalCluster, http: aiohttp.ClientSession, recorder: Recorder, size: int) -> None:
        self.proxy = Proxy()
        self.size = size
        """How many replicas the run began with."""
        self.members: list[str] = []
        """The replicas that belong to the cluster, whatever has been done to them."""
        self.ownership = Ownership(0, -1, "", {})
        self._cluster = cluster
        self._http = http
        self._recorder = recorder
        self._ports = PortClaims()
        self._meant_to_run: list[Process] = []

    def replicas(self) -> Sequence[str]:
        return [name for name in self.members if self.replica(name) in self._meant_to_run] or self.members

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        while True:
            try:
                return await self._call(replica, method, path, body)
            except aiohttp.ClientConnectorError:  # Nothing was sent, and a replica's first moments are worth a call.
                if replica not in self.members:
                    return None
                await asyncio.sleep(_POLL_SECONDS)
            except (aiohttp.ClientError, OSError):
                return None

    async def _call(self, replica: str, method: str, path: str, body: Any) -> Reply:
        async with self._http.request(method, self._cluster.replicas[replica].url + path, json=body) as response:
            text = await response.text(errors="replace")
        return response.status, _parsed(text)

    async def listen(self, replica: str, path: str, seconds: float) -> Reply | None:
        reply: Reply | None = None
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(seconds), self._http.get(self._cluster.replicas[replica].url + path) as response:
                if response.status != 200:
                    return response.status, _parsed(await response.text(errors="replace"))
                events: list[Any] = []
                reply = 200, {"events": events}
                async for line in response.content:
                    if line.startswith(b"data: ") and line.endswith(b"\n"):
                        events.append(json.loads(line.removeprefix(b"data: ")))
        return reply

    def own_address(self) -> str:
        return f"{LOOPBACK}:{self.zookeeper[0].port}"

    def replica(self, name: str) -> Process:
        return self._cluster.replicas[name]

    @property
    def zookeeper(self) -> list[ZooKeeperNode]:
        return self._cluster.zookeeper.nodes

    async def zookeeper_leader(self) -> ZooKeeperNode | None:
        return await asyncio.to_thread(self._cluster.zookeeper.leader)

    async def add_replica(self) -> str:
        name = next(name for number in itertools.count(1) if (name := f"r{number}") not in self.members)
        if name not in self._cluster.replicas:
            port = self._ports.claim()
            servers = [f"{LOOPBACK}:{await self.proxy.to_zookeeper(name, node.port)}" for node in self.zookeeper]
            flags = {
                "store": f"zk://{','.join(servers)}/ringyard",
                "advertise": f"http://{LOOPBACK}:{await self.proxy.to_replica(name, port)}",
                "session-timeout": f"{SESSION_SECONDS}s",
                "history": f"sqlite:///{quote(str(self._cluster.folder))}/history.db",
            }
            self._cluster.define(name, port=port, flags=flags)
        self.start(self.replica(name))
        self.members.append(name)
        return name

    def start(self, *processes: Process) -> None:
        for process in processes:
            process.start()
            self._meant_to_run.append(process)

    def kill(self, *processes: Process) -> bool:
        """Returns whether all were running."""
        running = all(process.running for process in processes)
        for process in processes:
            self._excuse(process)
            process.kill()
        return running

    async def terminate(self, process: Process) -> bool:
        async def ended() -> bool:
            return not process.running

        running = process.running
        self._excuse(process)
        process.ask_to_stop()
        await eventually(ended, _STOP_SECONDS)
        process.kill()
        return running

    async def is_whole(self) -> bool:
        """Whether every ZooKeeper node serves, and every member is ready, in one ring of exactly the members."""
        for process in [each for each in self._meant_to_run if not each.running]:
            self.kill(process)
            self.start(process)
        names = list(self.members)
        rings = [await self._ring(name) for name in names]
        if not all(ring and ring.hosts.keys() == set(names) and ring.epoch == self.ownership.epoch for ring in rings):
            return False
        return all([await self._get(name, "/readyz") for name in names]) and await self._zookeeper_serves()

    async def watch_ownership(self) -> None:
        for turn in itertools.count():
            if awake := [name for name in self.members if not self.replica(name).paused]:
                await self._ring(awake[turn % len(awake)])
            await asyncio.sleep(_WATCH_SECONDS)

    async def launch(self) -> None:
        self.start(*self.zookeeper)
        await self._await_start(self._zookeeper_serves, "ZooKeeper to serve")
        for _ in range(self.size):
            await self.add_replica()
        await self._await_start(self.is_whole, "the replicas to form a ring")

    async def aclose(self) -> None:
        self.kill(*reversed(self._cluster.processes))
        self._ports.close()
        await self.proxy.close()

    async def _await_start(self, reached: Callable[[], Awaitable[bool]], goal: str) -> None:
        async def started() -> bool:
            for process in self._meant_to_run:
                if not process.running:
                    raise LaunchFailed(process.describe_exit())
            return await reached()

        if not await eventually(started, _START_SECONDS):
            raise LaunchFailed(f"waited {_START_SECONDS:g} s in vain for {goal} (see {self._cluster.folder})")

    def _excuse(self, process: Process) -> None:
        if process not in self._meant_to_run:
            return
        self._meant_to_run.remove(process)
        if not process.running:
            now = self._recorder.now()
            self._recorder.add(Fault(UNPLANNED_EXIT, process.name, now, now, False, process.describe_exit()))

    async def _zookeeper_serves(self) -> bool:
        return await asyncio.to_thread(lambda: all(node.mode() for node in self.zookeeper))

    async def _ring(self, name: str) -> Ownership | None:
        reply = await self._get(name, "/v1/cluster")
        if reply is None:
            return None
        hosts = {each["name"]: each["hosts"] for each in reply[1]["replicas"]}
        seen = Ownership(self._recorder.now(), reply[1]["epoch"], reply[1]["coordinator"], hosts)
        if seen.epoch > self.ownership.epoch or (seen.epoch == self.ownership.epoch and hosts != self.ownership.hosts):
            self.ownership = seen
            self._recorder.add(seen)
        return seen

    async def _get(self, name: str, path: str) -> Reply | None:
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with asyncio.timeout(_PROBE_SECONDS):
                reply = await self._call(name, "GET", path, None)
                return reply if reply[0] == 200 else None
        return None


@contextlib.asynccontextmanager
async def running_testbed(folder: Path, replicas: int, nodes: int, recorder: Recorder) -> AsyncIterator[Testbed]:
    # A connection for each call: on a reused one, aiohttp may repeat a call unasked, which no history would show.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
        with contextlib.closing(LocalCluster(folder, 0, zookeeper_nodes=nodes)) as cluster:
            async with contextlib.aclosing(Testbed(cluster, http, recorder, replicas)) as testbed:
                await testbed.launch()
                yield testbed
