"""A real ZooKeeper and one process per replica, with the means to harm and heal them."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from ringyard.local.launcher import Launcher
from ringyard.local.ports import PortClaims
from ringyard.local.process import Process, stop_all, wait_until
from ringyard.local.replica import ReplicaProcess
from ringyard.local.zookeeper import LocalZooKeeper

ZOOKEEPER_FOLDER = "zookeeper"


def replica_names(count: int) -> list[str]:
    return [f"r{number}" for number in range(1, count + 1)]


class LocalCluster(Launcher):
    """Entering it starts everything and waits for one ring; leaving it stops everything.

    Replicas are named r1, r2 and so on, and keep their port across restarts. `flags` go to every `ringyard serve`,
    without their dashes: `{"session-timeout": "2s"}`. Without `first_port`, free ports are chosen.
    If the flags ask for tokens, `token` is one that may read the ring; without it, only readiness is awaited.
    """

    def __init__(
        self,
        folder: Path,
        replicas: int = 3,
        *,
        first_port: int | None = None,
        flags: Mapping[str, str] | None = None,
        token: str | None = None,
        zookeeper_nodes: int = 1,
        zookeeper_settings: Mapping[str, str] | None = None,
    ) -> None:
        self.folder = folder.absolute()
        self.zookeeper = LocalZooKeeper(self.folder / ZOOKEEPER_FOLDER, zookeeper_nodes, zookeeper_settings)
        self.replicas: dict[str, ReplicaProcess] = {}
        self._flags = {"store": f"zk://{self.zookeeper.address}/ringyard", **(flags or {})}
        self._token = token
        self._claims = PortClaims()
        self._meant_to_run: set[str] = set()
        for offset, name in enumerate(replica_names(replicas)):
            self.define(name, port=None if first_port is None else first_port + offset)

    @property
    def live(self) -> list[str]:
        """The replicas that were started, and not since killed, terminated or paused through this object."""
        return [name for name, replica in self.replicas.items() if name in self._meant_to_run and not replica.paused]

    @property
    def urls(self) -> list[str]:
        return [self.replicas[name].url for name in self.live]

    @property
    def processes(self) -> list[Process]:
        return [*self.zookeeper.nodes, *self.replicas.values()]

    def define(self, name: str, *, port: int | None = None, flags: Mapping[str, str] | None = None) -> ReplicaProcess:
        """Add a replica without starting it. Its own `flags` win, so it can be routed through a proxy."""
        if name in self.replicas:
            raise ValueError(f"replica {name} is already defined")
        log_path = self.folder / "logs" / f"{name}.log"
        replica = ReplicaProcess(name, port or self._claims.claim(), {**self._flags, **(flags or {})}, log_path)
        self.replicas[name] = replica
        return replica

    def start(self, *names: str) -> None:
        """Start replicas, new or known. `settle` waits for them."""
        for name in names:
            (self.replicas.get(name) or self.define(name)).start()
            self._meant_to_run.add(name)

    def kill(self, *names: str) -> None:
        self._meant_to_run.difference_update(names)
        for name in names:
            self.replicas[name].kill()

    def terminate(self, *names: str) -> None:
        """Send SIGTERM and wait for the exits."""
        self._meant_to_run.difference_update(names)
        stop_all(self.replicas[name] for name in names)

    def pause(self, name: str) -> None:
        self.replicas[name].pause()

    def resume(self, name: str) -> None:
        self.replicas[name].resume()

    def settle(self, seconds: float = 60.0) -> None:
        """Wait until the live replicas are all ready, in one ring that has exactly them."""
        names = self.live
        replicas = [self.replicas[name] for name in names]

        def agreed() -> bool:
            if "tokens" in self._flags and not self._token:
                return all(replica.is_ready() for replica in replicas)
            first = replicas[0].ready_ring(self._token)
            if first is None or first[1] != set(names):
                return False
            return all(replica.ready_ring(self._token) == first for replica in replicas[1:])

        if replicas:
            wait_until(agreed, f"{', '.join(names)} to form one ring", replicas, seconds)

    def close(self) -> None:
        with closing(self._claims), closing(self.zookeeper):
            if self.zookeeper.leader():
                self.terminate(*self.replicas)  # They leave the ring, so the next run waits for no old session.
            else:
                self.kill(*self.replicas)

    def _launch(self) -> None:
        self.zookeeper.start()
        self.start(*self.replicas)
        self.settle()
