"""A local cluster: ZooKeeper, replica processes and their data folder.

The data folder of `ringyard up` is closed to other users, and serves one kind of store.
"""

import http.client
import json
import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path

from ring.sqlite_file import FILE_NAME
from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, Launcher, PortClaims, Process, stop_all, wait_until
from ringyard.local.zookeeper import LocalZooKeeper

_PROBE_SECONDS = 2.0


class ReplicaProcess(Process):
    """One `ringyard serve` process."""

    def __init__(
        self, name: str, port: int, flags: Mapping[str, str], log_path: Path, module: Sequence[str] = ("ringyard",)
    ) -> None:
        """`flags` are those of `serve`, without their dashes. One with an empty value is a switch.

        `module` may name a wrapper around the command line, with its own arguments.
        """
        flags = {"name": name, "listen": f"{LOOPBACK}:{port}", **flags}
        # -P keeps a `scheduler.py` or `ring/` in the working folder from shadowing our packages.
        command = [sys.executable, "-P", "-m", *module, "serve"]
        command += (f"--{flag}={value}" if value else f"--{flag}" for flag, value in flags.items())
        # Settings meant for some other replica, such as RINGYARD_ADVERTISE, must not reach this one.
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RINGYARD_")}
        super().__init__(name, command, log_path, environment)
        self.port = port
        self.url = f"http://{LOOPBACK}:{port}"

    def ready_ring(self, token: str | None = None) -> tuple[int, frozenset[str]] | None:
        """The epoch and members of the ring that it is ready to serve, if any."""
        # The ring comes first: readiness seen before it could be that of the ring before.
        cluster = self._get("/v1/cluster", token)
        if cluster is None or not self.is_ready():
            return None
        ring = json.loads(cluster)
        return ring["epoch"], frozenset(replica["name"] for replica in ring["replicas"])

    def is_ready(self) -> bool:
        return self._get("/readyz") is not None

    def _get(self, path: str, token: str | None = None) -> bytes | None:
        try:
            with closing(http.client.HTTPConnection(LOOPBACK, self.port, timeout=_PROBE_SECONDS)) as link:
                link.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
                reply = link.getresponse()
                return reply.read() if reply.status == 200 else None
        except (OSError, http.client.HTTPException):
            return None


ZOOKEEPER_FOLDER = "zookeeper"


def replica_names(count: int) -> list[str]:
    return [f"r{number}" for number in range(1, count + 1)]


class LocalCluster(Launcher):
    """A real ZooKeeper and one process per replica, which can be killed, paused and restarted.

    Entering it starts everything and waits for one ring; leaving it stops everything.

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


def prepare_data_folder(folder: Path, *, zookeeper: bool) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise LaunchFailed(f"cannot use {folder} as the data folder: {error.strerror}") from None
    has_embedded = (folder / FILE_NAME).exists()
    has_zookeeper = (folder / ZOOKEEPER_FOLDER).is_dir()
    if zookeeper and has_embedded and not has_zookeeper:
        raise LaunchFailed(f"{folder} holds an embedded cluster; leave out --zookeeper, or name another --data folder")
    if not zookeeper and has_zookeeper and not has_embedded:
        raise LaunchFailed(f"{folder} holds a ZooKeeper cluster; add --zookeeper, or name another --data folder")


def zookeeper_auth_file(folder: Path) -> Path:
    """The credentials that keep the machine's other users out of the ledger. They are made at the first call."""
    home = folder / ZOOKEEPER_FOLDER
    home.mkdir(mode=0o700, exist_ok=True)
    home.chmod(0o700)
    path = home / "auth"
    if not path.exists():
        draft = path.with_suffix(".new")
        with draft.open("w") as file:
            print(f"ringyard:{secrets.token_urlsafe(32)}", file=file, flush=True)
            os.fsync(file.fileno())  # Without it, the ledger cannot be opened again.
        draft.replace(path)
    return path
