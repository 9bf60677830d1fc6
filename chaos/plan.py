"""What a run with real processes is to do: the known faults and scenarios, and the checks on a user's choice."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scheduler.model.errors import Invalid
from scheduler.model.names import shown

PROCESS_FAULTS = {
    "kill-shard": "kill -9 a replica that is not the coordinator",
    "kill-coordinator": "kill -9 the coordinator while it holds other replicas' hosts",
    "kill-all": "kill -9 every replica at once",
    "pause": "stop a replica until its session has expired and its hosts have moved",
    "rolling-restart": "restart each replica in turn, with SIGTERM",
    "scale-up": "add a replica",
    "scale-down": "remove a replica",
    "zookeeper-leader": "kill -9 ZooKeeper's leader",
    "zookeeper-quorum": "kill -9 a majority of ZooKeeper's nodes",
}
NETWORK_FAULTS = {
    "cut-zookeeper": "cut a replica off from ZooKeeper, one way or both",
    "cut-peers": "cut a replica off from one peer or all, one way or both",
    "delay": "delay a replica's traffic by up to 400 ms",
    "drop-commit": "drop a connection to ZooKeeper after a commit was sent",
}
MACHINE_FAULTS = {
    "wrong-clock": "move one replica's wall clock by up to a day, and back",
    "slow-replica": "stop a replica for most of each second, so that it stays in the ring",
    "zookeeper-disk": "fill the disk under one ZooKeeper node, or all",
    "history-outage": "make every write to the history's database hang and fail",
}
MIXED_FAULTS = PROCESS_FAULTS | NETWORK_FAULTS | MACHINE_FAULTS
FAULTS = MIXED_FAULTS | {
    "jump-clocks": "move every replica's wall clock, so that the cluster's time follows",
    "embedded-disk": "fill the disk under the embedded store",
    "restore": "lose the store and restore a backup, while real agents run jobs",
}
RESTARTING_FAULTS = frozenset(
    ("kill-shard", "kill-coordinator", "kill-all", "rolling-restart", "scale-up", "scale-down", "restore")
)
RULED_OUT = {
    "jump-clocks": ("calendar",),
    "restore": ("events", "history", "heartbeats"),
}
"""The workload's features whose checks a fault would rightly fail. That is why such a fault is not in `mixed`."""


@dataclass(frozen=True)
class Scenario:
    about: str
    faults: tuple[str, ...]
    seconds: float = 20
    min_faults: int = 1
    lifecycle_pace: float = 0.5
    """The calls on requests that wait and change, for each plain one."""
    share_without_restarts: float = 0
    """In this last share of the duration no replica is restarted, so that a leak has time to show."""


SCENARIOS = {
    "mixed": Scenario("every fault that can be mixed, for 90 seconds", tuple(MIXED_FAULTS), 90),
    "soak": Scenario(
        "the same, for 30 minutes and at least 200 faults", tuple(MIXED_FAULTS), 1800, 200, share_without_restarts=1 / 3
    ),
    "network": Scenario("every fault of the network, for 30 seconds", tuple(NETWORK_FAULTS), 30),
    "queue": Scenario(
        "mostly waiters, leases and moves, while the coordinator is killed or paused and commits are lost",
        ("kill-coordinator", "pause", "drop-commit"),
        30,
        lifecycle_pace=2,
    ),
    "outage": Scenario(
        "mostly waiters, leases and heartbeats, through outages of the whole scheduler",
        ("kill-all", "zookeeper-quorum", "cut-zookeeper"),
        30,
        lifecycle_pace=2,
    ),
    **{name: Scenario(about, (name,)) for name, about in FAULTS.items()},
}

_NEED_PEERS = ("kill-coordinator", "cut-peers", "wrong-clock")
_ON_THE_EMBEDDED_STORE = ("kill-all", "rolling-restart", "slow-replica", "history-outage", "jump-clocks", "restore")
_NEED_LINUX = ("zookeeper-disk", "embedded-disk")


@dataclass(frozen=True)
class RunOptions:
    scenario: str
    seed: int
    seconds: float
    min_faults: int
    replicas: int
    zookeeper_nodes: int
    """0 is the embedded store."""
    faults: tuple[str, ...]
    rate: float
    url: str = ""
    """Of the user's own cluster, whose `faults` are shell commands. Its size is the user's too."""

    @property
    def command(self) -> str:
        words = ["ringyard", "chaos", self.scenario, f"--seed={self.seed}", f"--duration={self.seconds:g}s"]
        words.append(f"--rate={self.rate:g}")
        if self.min_faults != SCENARIOS[self.scenario].min_faults:
            words.append(f"--min-faults={self.min_faults}")
        if self.url:
            return shlex.join([*words, f"--url={self.url}", *(f"--fault-command={each}" for each in self.faults)])
        words += [f"--replicas={self.replicas}", f"--zookeeper-nodes={self.zookeeper_nodes}"]
        if self.faults != SCENARIOS[self.scenario].faults:
            words.append(f"--faults={','.join(self.faults)}")
        return shlex.join(words)


def make_plan(
    scenario: str,
    *,
    seed: int,
    rate: float,
    seconds: float | None = None,
    min_faults: int | None = None,
    replicas: int | None = None,
    nodes: int | None = None,
    faults: str | None = None,
    url: str | None = None,
    commands: Sequence[str] = (),
) -> RunOptions:
    """What is None is left to the scenario."""
    _require_known("scenario", [scenario], SCENARIOS)
    if seconds is not None and seconds < 1:
        raise Invalid("--duration: must be at least 1s")
    if not 1 <= rate <= 10_000:
        raise Invalid("--rate: must be between 1 and 10000 calls a second")
    seconds, min_faults = seconds or SCENARIOS[scenario].seconds, min_faults or SCENARIOS[scenario].min_faults
    if url is None:
        if commands:
            raise Invalid("--fault-command: is for a cluster of your own; name that with --url")
        return RunOptions(scenario, seed, seconds, min_faults, *_local_cluster(scenario, replicas, nodes, faults), rate)
    if scenario in FAULTS or (replicas, nodes, faults) != (None, None, None):
        raise Invalid(
            "--url: the built-in faults, --replicas and --zookeeper-nodes are for a cluster that chaos starts"
        )
    if not commands or not all(map(str.strip, commands)):
        raise Invalid("--url: give a --fault-command that injects a fault, such as 'sh examples/chaos/compose.sh'")
    return RunOptions(scenario, seed, seconds, min_faults, 0, 0, tuple(commands), rate, url)


def _local_cluster(
    scenario: str, replicas: int | None, nodes: int | None, faults: str | None
) -> tuple[int, int, tuple[str, ...]]:
    """Its replicas, its ZooKeeper nodes, and the faults that it allows."""
    chosen = SCENARIOS[scenario].faults
    if faults is not None:
        chosen = tuple(dict.fromkeys(name.strip() for name in faults.split(",")))
        _require_known("fault", chosen, FAULTS)
    if nodes not in (None, 0, 1, 3):
        raise Invalid("--zookeeper-nodes: must be 1 or 3, or 0 for the embedded store")
    if nodes is None:
        nodes = 0 if "embedded-disk" in chosen else 3 if any(name.startswith("zookeeper-") for name in chosen) else 1
    replicas = replicas or (3 if nodes else 1)
    if not nodes and replicas > 1:
        raise Invalid("--replicas: the embedded store serves one process, so it must be 1")
    obstacles = {name: need for name in chosen if (need := _unmet_need(name, replicas, nodes))}
    possible = tuple(name for name in chosen if name not in obstacles)
    # A scenario makes do with the faults that its cluster allows; a fault that was asked for by name must be possible.
    if obstacles and (faults is not None or not possible):
        name, need = next(iter(obstacles.items()))
        raise Invalid(f"the fault {name} needs {need}")
    return replicas, nodes, possible


def _unmet_need(fault: str, replicas: int, nodes: int) -> str | None:
    if fault in _NEED_LINUX and sys.platform != "linux":
        return "Linux"
    if fault == "embedded-disk":
        return "--zookeeper-nodes 0" if nodes else None
    if not nodes and fault not in _ON_THE_EMBEDDED_STORE:
        return "ZooKeeper, not the embedded store"
    if fault in _NEED_PEERS and replicas == 1:
        return "at least 2 replicas"
    return "--zookeeper-nodes 3" if fault == "zookeeper-leader" and nodes == 1 else None


def _require_known(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise Invalid(f"unknown {what} {shown(name)}; the known ones are {', '.join(known)}")
