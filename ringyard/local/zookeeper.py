"""A local ZooKeeper: finding, configuring and running it."""

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringyard.local.errors import LaunchFailed
from ringyard.local.process import LOOPBACK, Launcher, PortClaims, Process, wait_until

MAIN_CLASS = "org.apache.zookeeper.server.quorum.QuorumPeerMain"

JVM_FLAGS = (
    "-Xms256m",
    "-Xmx3g",  # The whole ledger lives on the heap, with the last 500 transactions of up to 1 MB each.
    "-XX:+ExitOnOutOfMemoryError",  # A server that limps on keeps its sessions and answers nothing.
    # The replicas share the cores, so spend none on concurrent collection or the optimising compiler.
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",  # Its file would be left behind by a kill.
    "-Djava.net.preferIPv4Stack=true",
    "-Dzookeeper.jmx.log4j.disable=true",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
)

_SETTINGS = {
    "tickTime": "200",  # Sessions expire on a tick, so a short one keeps takeovers prompt.
    "minSessionTimeout": "400",
    "maxSessionTimeout": "600000",  # The default of 20 ticks would silently shorten --session-timeout.
    "initLimit": "300",  # In ticks: a minute for a follower to load a large ledger.
    "syncLimit": "25",
    "forceSync": "yes",
    "autopurge.purgeInterval": "1",  # In hours. By default old logs are kept until the disk is full.
    "autopurge.snapRetainCount": "3",
    "maxClientCnxns": "0",  # The limit is per address, and every client here has the same one.
    "clientPortAddress": LOOPBACK,
    "admin.enableServer": "false",
    "4lw.commands.whitelist": "srvr,mntr,conf",
}


@dataclass(frozen=True)
class NodePorts:
    client: int
    quorum: int
    election: int


def config_text(data_folder: Path, own: NodePorts, ensemble: Sequence[NodePorts], extra: Mapping[str, str]) -> str:
    settings = {**_SETTINGS, "dataDir": str(data_folder), "clientPort": str(own.client)}
    if len(ensemble) > 1:
        for number, ports in enumerate(ensemble, 1):
            settings[f"server.{number}"] = f"{LOOPBACK}:{ports.quorum}:{ports.election}"
    return "".join(f"{key}={_escaped(value)}\n" for key, value in {**settings, **extra}.items())


def _escaped(value: str) -> str:
    """Java reads the file as Latin-1 with backslash escapes, and a folder may have any name."""
    return "".join(
        char
        if " " <= char <= "~" and char != "\\"
        else "\\u" + char.encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")
        for char in value
    )


JAR_SETTING = "RINGYARD_ZOOKEEPER_JAR"
_DEBIAN_JAR = Path("/usr/share/java/zookeeper.jar")
_DEBIAN_LOGGER_JAR = Path("/usr/share/java/slf4j-simple.jar")
_DEBIAN_TLS_JAR = Path("/usr/share/java/netty-codec.jar")  # The manifest of zookeeper.jar leaves it out.


@dataclass(frozen=True)
class Installation:
    java: str
    classpath: str


def find_installation(environment: Mapping[str, str] = os.environ) -> Installation:
    classpath = _named_classpath(environment[JAR_SETTING]) if environment.get(JAR_SETTING) else _debian_classpath()
    return Installation(_java(environment), classpath)


def _debian_classpath() -> str:
    if not _DEBIAN_JAR.exists():
        raise LaunchFailed(
            "ZooKeeper is not installed: run `sudo apt-get install zookeeper`, or unpack an Apache ZooKeeper "
            f"release (3.8 or later) and set {JAR_SETTING} to its folder"
        )
    return os.pathsep.join(map(str, [_DEBIAN_JAR, _DEBIAN_LOGGER_JAR, _DEBIAN_TLS_JAR]))


def _named_classpath(setting: str) -> str:
    """The setting is a jar, a whole classpath, or the folder of an unpacked release."""
    entries = []
    for entry in map(Path, setting.split(os.pathsep)):
        if not (entry.parent if entry.name == "*" else entry).exists():
            raise LaunchFailed(f"{JAR_SETTING} names {entry}, which does not exist")
        entries.append(entry / "lib" / "*" if (entry / "lib").is_dir() else entry)
    return os.pathsep.join(str(entry.absolute()) for entry in entries)


def _java(environment: Mapping[str, str]) -> str:
    home = environment.get("JAVA_HOME")
    java = (home and shutil.which(Path(home, "bin", "java"))) or shutil.which("java", path=environment.get("PATH"))
    if not java:
        raise LaunchFailed("ZooKeeper needs Java: run `sudo apt-get install default-jre-headless`, or set JAVA_HOME")
    return str(java)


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
    """A real ZooKeeper on free loopback ports: one node, or an ensemble.

    Its ports and data outlast `kill`, so `start` brings back the same servers.
    """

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
