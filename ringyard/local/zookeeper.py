"""A real ZooKeeper on free loopback ports: one node, or an ensemble."""

import re
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from ringyard.local.launcher import Launcher
from ringyard.local.ports import LOOPBACK, PortClaims
from ringyard.local.process import Process, wait_until
from ringyard.local.zookeeper_config import JVM_FLAGS, MAIN_CLASS, NodePorts, config_text
from ringyard.local.zookeeper_install import find_installation

_START_SECONDS = 90.0


class ZooKeeperNode(Process):
    def __init__(self, name: str, command: Sequence[str], log_path: Path, port: int) -> None:
        super().__init__(name, command, log_path)
        self.port = port
        self.address = f"{LOOPBACK}:{port}"

    def report(self, command: str) -> str:
        """The answer to `srvr`, `mntr` or `conf`; empty when the node does not answer."""
        try:
            with socket.create_connection((LOOPBACK, self.port), timeout=1) as link, link.makefile("rb") as answer:
                link.sendall(command.encode())
                return answer.read().decode()
        except OSError:
            return ""

    def mode(self) -> str | None:
        """`standalone`, `leader` or `follower`; None while it does not serve."""
        match = re.search(r"^Mode: (\w+)", self.report("srvr"), re.MULTILINE)
        return match[1] if match else None


class LocalZooKeeper(Launcher):
    """Its ports and data outlast `kill`, so `start` brings back the same servers."""

    def __init__(self, folder: Path, nodes: int = 1, settings: Mapping[str, str] | None = None) -> None:
        installation = find_installation()
        self._claims = PortClaims()
        ensemble = [NodePorts(self._claims.claim(), self._claims.claim(), self._claims.claim()) for _ in range(nodes)]
        self.nodes: list[ZooKeeperNode] = []
        for number, ports in enumerate(ensemble, 1):
            home = folder.absolute() / f"node{number}"
            (home / "data").mkdir(parents=True, exist_ok=True)
            (home / "data" / "myid").write_text(f"{number}\n")
            (home / "zoo.cfg").write_text(config_text(home / "data", ports, ensemble, settings or {}))
            command = [installation.java, *JVM_FLAGS, "-cp", installation.classpath, MAIN_CLASS, str(home / "zoo.cfg")]
            name = "ZooKeeper" if nodes == 1 else f"ZooKeeper node {number}"
            self.nodes.append(ZooKeeperNode(name, command, home / "zookeeper.log", ports.client))

    @property
    def address(self) -> str:
        """`127.0.0.1:PORT`, comma-separated for an ensemble."""
        return ",".join(node.address for node in self.nodes)

    def start(self) -> None:
        """Start the nodes that are down, and wait until all but the paused ones serve."""
        for node in self.nodes:
            if not node.running:
                node.start()
        awake = [node for node in self.nodes if not node.paused]
        wait_until(lambda: all(node.mode() for node in awake), "ZooKeeper to serve", awake, _START_SECONDS)

    def leader(self) -> ZooKeeperNode | None:
        return next((node for node in self.nodes if node.mode() in ("leader", "standalone")), None)

    def kill(self) -> None:
        for node in self.nodes:
            node.kill()

    def close(self) -> None:
        self.kill()  # ZooKeeper has no orderly stop to wait for: what it acknowledged is on disk.
        self._claims.close()

    def _launch(self) -> None:
        self.start()
