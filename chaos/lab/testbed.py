"""A local cluster whose every inner connection passes the proxy. It touches only processes that it started."""

import asyncio
import contextlib
import itertools
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

import aiohttp
import psutil

from chaos.history import UNPLANNED_EXIT, Fault, Finding, Ownership, Recorder, Sample
from chaos.lab import shifted_clock
from chaos.lab.logs import LogTail, errors_in
from chaos.lab.proxy import Proxy
from chaos.lab.target import Target, eventually, open_session, without_items
from chaos.workload import Reply
from ringyard.local.cluster import ZOOKEEPER_FOLDER, ReplicaProcess
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, PortClaims, Process
from ringyard.local.zookeeper import LocalZooKeeper, ZooKeeperNode

SESSION_SECONDS = 2.0

_START_SECONDS = 120.0
_STOP_SECONDS = 15.0
_SAMPLE_SECONDS = 5.0
_EMBEDDED_FOLDER = "embedded"


def remove_store(folder: Path) -> None:
    """Delete what the store of the run in this folder holds."""
    for data in (*folder.glob(f"{ZOOKEEPER_FOLDER}/*/data/version-2"), *folder.glob(_EMBEDDED_FOLDER)):
        shutil.rmtree(data)


class Testbed(Target):
    """ZooKeeper, replicas and their proxy, as the workload and the faults reach them."""

    def __init__(self, folder: Path, http: aiohttp.ClientSession, recorder: Recorder, size: int, nodes: int) -> None:
        """With 0 ZooKeeper `nodes`, its one replica has the embedded store."""
        super().__init__(http, recorder, size)
        self.folder = folder.absolute()
        self.history_file = self.folder / "history.db"
        self.proxy = Proxy()
        self.clock_error = 0.0
        """The seconds by which all replicas' wall clocks are ahead."""
        self.hidden: set[str] = set()
        """The names and tenants that the workload's lists leave out."""
        self._ensemble = LocalZooKeeper(self.folder / ZOOKEEPER_FOLDER, nodes) if nodes else None
        self.zookeeper: list[ZooKeeperNode] = self._ensemble.nodes if self._ensemble else []
        self._replicas: dict[str, ReplicaProcess] = {}
        self._logs: list[LogTail] = []
        self._expected_errors: list[str] = []
        self._ports = PortClaims()
        self._expected_running: list[Process] = []
        self._calls_pass = asyncio.Event()
        self._calls_pass.set()
        self._holds = 0

    def url(self, member: str) -> str:
        return self._replicas[member].url

    def own_address(self) -> str:
        return f"{LOOPBACK}:{(self.zookeeper[0] if self.zookeeper else self._replicas['r1']).port}"

    def replicas(self) -> Sequence[str]:
        return [name for name in self.members if self.replica(name) in self._expected_running] or self.members

    async def call(self, replica: str, method: str, path: str, body: Any) -> Reply | None:
        await self._calls_pass.wait()
        holds, reply = self._holds, await super().call(replica, method, path, body)
        if holds != self._holds:
            return None
        return without_items(reply, lambda item: not self.hidden.isdisjoint((item.get("name"), item.get("tenant"))))

    @contextlib.contextmanager
    def holding_calls(self) -> Iterator[None]:
        """The workload's calls wait, and those in flight get no reply. So it learns nothing of what happens now."""
        self._holds += 1
        self._calls_pass.clear()
        try:
            yield
        finally:
            self._calls_pass.set()

    def replica(self, name: str) -> Process:
        return self._replicas[name]

    async def zookeeper_leader(self) -> ZooKeeperNode | None:
        return await asyncio.to_thread(self._ensemble.leader) if self._ensemble else None

    async def add_replica(self) -> str:
        name = next(name for number in itertools.count(1) if (name := f"r{number}") not in self.members)
        if name not in self._replicas:
            self._replicas[name] = await self._define(name)
            self._logs.append(LogTail(self._replicas[name].log_path))
        self.set_clock(name, self.clock_error)
        self.start(self.replica(name))
        self.members.append(name)
        return name

    def set_clock(self, name: str, error_seconds: float) -> None:
        shifted_clock.set_error(self._clock_file(name), error_seconds)

    def start(self, *processes: Process) -> None:
        for process in processes:
            process.start()
            self._expected_running.append(process)

    def expect_exit(self, process: Process) -> None:
        """From now until it is started again, its end is no surprise."""
        if process not in self._expected_running:
            return
        self._expected_running.remove(process)
        if not process.running:
            now = self.recorder.now()
            self.recorder.add(Fault(UNPLANNED_EXIT, process.name, now, now, False, process.describe_exit()))

    def kill(self, *processes: Process) -> bool:
        """Returns whether all were running."""
        running = all(process.running for process in processes)
        for process in processes:
            self.expect_exit(process)
            process.kill()
        return running

    async def terminate(self, process: Process) -> bool:
        async def ended() -> bool:
            return not process.running

        running = process.running
        self.expect_exit(process)
        process.ask_to_stop()
        await eventually(ended, _STOP_SECONDS)
        process.kill()
        return running

    def lose_store(self) -> None:
        """Start the whole cluster again with nothing stored."""
        processes = [*self.zookeeper, *map(self.replica, self.members)]
        self.kill(*processes)
        remove_store(self.folder)
        self.ownership = Ownership(0, -1, "", {})
        self.start(*processes)

    async def is_healthy(self) -> bool:
        """Whether every ZooKeeper node serves, and every member is ready, in one ring of exactly the members."""
        for process in [each for each in self._expected_running if not each.running]:
            self.kill(process)
            self.start(process)
        agreed = await self._in_one_ring() and self.ownership.hosts.keys() == set(self.members)
        return agreed and await self._zookeeper_serves()

    @contextlib.contextmanager
    def expecting_error(self, phrase: str) -> Iterator[None]:
        """Meanwhile, a replica may log an error with this phrase."""
        self._read_logs()
        self._expected_errors.append(phrase)
        try:
            yield
        finally:
            self._read_logs()
            self._expected_errors.remove(phrase)

    async def monitor(self) -> None:
        """Until cancelled, record the replicas' memory and errors, and ZooKeeper's node count."""
        while True:
            self._read_logs()
            memory, nodes = {}, await asyncio.to_thread(self._node_count)
            for name in self.ownership.hosts.keys() & self.replicas():  # One that has yet to join is still loading.
                with contextlib.suppress(psutil.Error):
                    memory[name] = psutil.Process(self.replica(name).pid).memory_info().rss
            self.recorder.add(Sample(self.recorder.now(), memory, nodes))
            await asyncio.sleep(_SAMPLE_SECONDS)

    async def launch(self) -> None:
        self.start(*self.zookeeper)
        await self.await_start(self._zookeeper_serves, "ZooKeeper to serve")
        for _ in range(self.size):
            await self.add_replica()
        await self.await_start(self.is_healthy, "the replicas to form a ring")

    async def await_start(self, reached: Callable[[], Awaitable[bool]], goal: str) -> None:
        async def started() -> bool:
            for process in self._expected_running:
                if not process.running:
                    raise LaunchFailed(process.describe_exit())
            return await reached()

        if not await eventually(started, _START_SECONDS):
            raise LaunchFailed(f"waited {_START_SECONDS:g} s for {goal} (see {self.folder})")

    async def aclose(self) -> None:
        self.kill(*self._replicas.values(), *self.zookeeper)
        self._read_logs()
        self._ports.close()
        if self._ensemble:
            self._ensemble.close()
        await self.proxy.close()

    async def _define(self, name: str) -> ReplicaProcess:
        port = self._ports.claim()
        servers = [f"{LOOPBACK}:{await self.proxy.to_zookeeper(name, node.port)}" for node in self.zookeeper]
        flags = {
            "store": f"zk://{','.join(servers)}/ringyard" if servers else f"sqlite:{self.folder / _EMBEDDED_FOLDER}",
            "advertise": f"http://{LOOPBACK}:{await self.proxy.to_replica(name, port)}",
            "session-timeout": f"{SESSION_SECONDS}s",
            "history": f"sqlite:///{quote(str(self.history_file))}",
        }
        module = shifted_clock.__name__, str(self._clock_file(name))
        return ReplicaProcess(name, port, flags, self.folder / "logs" / f"{name}.log", module)

    def _clock_file(self, name: str) -> Path:
        return self.folder / f".{name}.clock"

    def _not_paused(self) -> Sequence[str]:
        return [name for name in self.members if not self.replica(name).paused]

    def _read_logs(self) -> None:
        for log in self._logs:
            for error in errors_in(log.read(), self._expected_errors):
                self.recorder.add(Finding(self.recorder.now(), "logged-error", f"{log.path.name}: {error}"))

    def _node_count(self) -> int | None:
        counts = (re.search(r"^Node count: (\d+)", node.report("srvr"), re.MULTILINE) for node in self.zookeeper)
        return next((int(match[1]) for match in counts if match), None)

    async def _zookeeper_serves(self) -> bool:
        return await asyncio.to_thread(lambda: all(node.mode() for node in self.zookeeper))


@contextlib.asynccontextmanager
async def running_testbed(folder: Path, replicas: int, nodes: int, recorder: Recorder) -> AsyncIterator[Testbed]:
    async with (
        open_session(aiohttp.TCPConnector) as http,
        contextlib.aclosing(Testbed(folder, http, recorder, replicas, nodes)) as testbed,
    ):
        await testbed.launch()
        yield testbed
