"""The settings of a local ZooKeeper, as text and flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ringyard.local.ports import LOOPBACK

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
