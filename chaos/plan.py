"""What a run with real processes is to do: the known faults and scenarios, and the checks on a user's choice."""

import shlex
from collections.abc import Iterable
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
FAULTS = PROCESS_FAULTS | NETWORK_FAULTS


@dataclass(frozen=True)
class Scenario:
    about: str
    faults: tuple[str, ...]
    seconds: float = 20
    min_faults: int = 1
    lifecycle_pace: float = 0.5
    """The calls on requests that wait and change, for each plain one."""


SCENARIOS = {
    "mixed": Scenario("every fault, for 90 seconds", tuple(FAULTS), 90),
    "soak": Scenario("every fault, for 30 minutes and at least 200 faults", tuple(FAULTS), 1800, 200),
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

_NEED_PEERS = ("kill-coordinator", "cut-peers")


@dataclass(frozen=True)
class RunOptions:
    scenario: str
    seed: int
    seconds: float
    min_faults: int
    replicas: int
    zookeeper_nodes: int
    faults: tuple[str, ...]
    rate: float

    @property
    def command(self) -> str:
        words = ["ringyard", "chaos", self.scenario, f"--seed={self.seed}", f"--duration={self.seconds:g}s"]
        words += [f"--replicas={self.replicas}", f"--zookeeper-nodes={self.zookeeper_nodes}", f"--rate={self.rate:g}"]
        if self.min_faults != SCENARIOS[self.scenario].min_faults:
            words.append(f"--min-faults={self.min_faults}")
        if self.faults != SCENARIOS[self.scenario].faults:
            words.append(f"--faults={','.join(self.faults)}")
        return shlex.join(words)


def make_plan(
    scenario: str,
    *,
    seed: int,
    replicas: int,
    rate: float,
    seconds: float | None = None,
    min_faults: int | None = None,
    nodes: int | None = None,
    faults: str | None = None,
) -> RunOptions:
    """What is None is left to the scenario."""
    _require_known("scenario", [scenario], SCENARIOS)
    chosen = SCENARIOS[scenario].faults
    if faults is not None:
        chosen = tuple(dict.fromkeys(name.strip() for name in faults.split(",")))
        _require_known("fault", chosen, FAULTS)
    if nodes not in (None, 1, 3):
        raise Invalid("--zookeeper-nodes: must be 1 or 3")
    if seconds is not None and seconds < 1:
        raise Invalid("--duration: must be at least 1s")
    if not 1 <= rate <= 10_000:
        raise Invalid("--rate: must be between 1 and 10000 calls a second")
    obstacles = dict.fromkeys(_NEED_PEERS if replicas == 1 else (), "at least 2 replicas")
    if nodes == 1:
        obstacles["zookeeper-leader"] = "--zookeeper-nodes 3"
    possible = tuple(name for name in chosen if name not in obstacles)
    # A scenario makes do with the faults that its cluster allows; a fault that was asked for by name must be possible.
    if possible != chosen and (faults is not None or not possible):
        name = next(name for name in chosen if name in obstacles)
        raise Invalid(f"the fault {name} needs {obstacles[name]}")
    nodes = nodes or (3 if any(name.startswith("zookeeper-") for name in possible) else 1)
    seconds, min_faults = seconds or SCENARIOS[scenario].seconds, min_faults or SCENARIOS[scenario].min_faults
    return RunOptions(scenario, seed, seconds, min_faults, replicas, nodes, possible, rate)


def _require_known(what: str, names: Iterable[str], known: Iterable[str]) -> None:
    for name in names:
        if name not in known:
            raise Invalid(f"unknown {what} {shown(name)}; the known ones are {', '.join(known)}")
