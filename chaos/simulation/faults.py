"""The simulated faults, and the nemesis that chooses among them.

A fault strikes one replica or everything. When it returns it has healed, and it says whether it took effect.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from chaos.checker.evidence import is_background, is_submission
from chaos.history import CLOCK_JUMP, Fault, History, Operation, Recorder
from chaos.simulation.cluster import SimulatedCluster, SimulatedReplica
from chaos.simulation.loop import VirtualProcess
from chaos.simulation.network import Path
from coordinator import calls
from ring.clock import SYNC_SECONDS
from ring.link import MessageKind, unpack_frame
from ring.store import Check, Create, Node, Op, Put
from scheduler.model.records import REQUESTS, USAGE, live_request

_MOST_REPLICAS = 5


@dataclass(frozen=True)
class Strike:
    cluster: SimulatedCluster
    victim: SimulatedReplica
    random: Random

    def span(self) -> float:
        """As often within the session timeout as past it."""
        short = self.random.random() < 0.5
        return self.cluster.conditions.session_seconds * self.random.uniform(*(0.05, 0.9) if short else (1.1, 2.5))

    async def last(self) -> None:
        await asyncio.sleep(self.span())

    def paths(self, *, both_ways: bool) -> list[Path]:
        """Between the victim and one of its peers, or all of them."""
        name = self.victim.name
        peers = [each.name for each in self.cluster.alive if each is not self.victim]
        if peers and self.random.random() < 0.5:
            peers = [self.random.choice(peers)]
        outward, inward = [(name, peer) for peer in peers], [(peer, name) for peer in peers]
        return outward + inward if both_ways else self.random.choice((outward, inward))


async def _restart_later(strike: Strike, machines: list[SimulatedReplica]) -> bool:
    await asyncio.sleep(strike.span() / 2)
    for machine in machines:
        if strike.cluster.machines[machine.name] is machine:
            strike.cluster.start(machine.name)
    return True


async def kill(strike: Strike) -> bool:
    strike.victim.kill()
    return await _restart_later(strike, [strike.victim])


async def kill_all(strike: Strike) -> bool:
    machines = strike.cluster.alive
    for machine in machines:
        machine.kill()
    return await _restart_later(strike, machines)


async def restart(strike: Strike) -> bool:
    await strike.victim.terminate()
    return await _restart_later(strike, [strike.victim])


async def scale(strike: Strike) -> bool:
    serving = sum(machine.serving for machine in strike.cluster.alive)
    if serving > strike.random.randint(1, _MOST_REPLICAS - 1):
        await strike.victim.terminate()
    else:
        strike.cluster.start()
    return True


async def pause(strike: Strike) -> bool:
    strike.victim.process.pause()
    await strike.last()
    strike.victim.process.wake()
    return True


async def replace(strike: Strike) -> bool:
    """A new replica joins while the victim is paused, and takes over its hosts."""
    strike.victim.process.pause()
    successor = strike.cluster.start()
    await asyncio.sleep(strike.cluster.conditions.session_seconds)
    await strike.last()
    strike.victim.process.wake()
    if len(strike.cluster.alive) > strike.cluster.conditions.replicas:
        await strike.last()
        await strike.random.choice((successor, strike.victim)).terminate()
    return True


async def lose_reply(strike: Strike) -> bool:
    """Aimed at a commit that has landed, this loses its reply; aimed at one that was sent, the commit itself."""
    connected = strike.victim.store.session is not None
    strike.victim.store.drop_connection()
    return connected


async def land_late(strike: Strike) -> bool:
    connected = strike.victim.store.session is not None
    strike.victim.store.drop_connection(linger=10 ** strike.random.uniform(-2, 0.3))
    return connected


async def cut_store(strike: Strike) -> bool:
    mute, deaf = strike.random.choice(((True, True), (True, False), (False, True)))
    strike.victim.store.cut(mute=mute, deaf=deaf)
    await strike.last()
    strike.victim.store.cut(mute=False, deaf=False)
    return True


async def lag(strike: Strike) -> bool:
    """The victim's follower falls far behind, and its watches with it."""
    store, seconds = strike.victim.store, strike.span()
    store.lag += seconds
    await asyncio.sleep(seconds)
    store.lag = max(store.lag - seconds, 0.0)
    return True


async def stall_store(strike: Strike) -> bool:
    seconds = strike.span()
    strike.cluster.ensemble.stall(seconds)
    await asyncio.sleep(seconds)
    return True


async def lose_quorum(strike: Strike) -> bool:
    ensemble = strike.cluster.ensemble
    if not ensemble.serving:
        return False
    ensemble.set_serving(False)
    await strike.last()
    ensemble.set_serving(True)
    return True


async def cut_peers(strike: Strike, *, both_ways: bool) -> bool:
    network, paths = strike.cluster.network, strike.paths(both_ways=both_ways)
    network.cut += paths
    network.review()
    await strike.last()
    for path in paths:
        network.cut.remove(path)
    network.review()
    return bool(paths)


async def delay(strike: Strike) -> bool:
    network, paths = strike.cluster.network, strike.paths(both_ways=strike.random.random() < 0.5)
    network.slow |= dict.fromkeys(paths, strike.random.uniform(0.05, 0.5))
    network.review()
    await strike.last()
    for path in paths:
        network.slow.pop(path, None)
    network.review()
    return bool(paths)


async def break_links(strike: Strike) -> bool:
    """The victim sees its links end. What it had sent on them arrives long after."""
    network = strike.cluster.network
    ends = [end for end in network.ends if end.process is strike.victim.process and not end.ended]
    linger = strike.random.uniform(0.05, 1) * network.silence_seconds
    for end in ends:
        end.end(linger)
    return bool(ends)


async def wrong_clock(strike: Strike) -> bool:
    """Only ever a minority's, so the cluster's time must not move."""
    victim, cluster = strike.victim, strike.cluster
    alone = len(victim.replica.context.membership.ring.members) < 2 or not victim.replica.ready
    if alone or _is_a_clock_wrong(cluster):
        return False
    victim.clock_error_seconds += strike.random.choice((-1, 1)) * 10 ** strike.random.uniform(1, 5)
    await strike.last()
    victim.clock_error_seconds = cluster.clock_error_seconds
    return True


def _is_a_clock_wrong(cluster: SimulatedCluster) -> bool:
    return any(machine.clock_error_seconds != cluster.clock_error_seconds for machine in cluster.alive)


async def jump_clocks(strike: Strike) -> bool:
    """Every clock jumps, for good. A step back rightly delays what is due, so it is short, and the next is forward."""
    cluster, random = strike.cluster, strike.random
    if _is_a_clock_wrong(cluster):
        return False
    cluster.clocks_went_back = not cluster.clocks_went_back and random.random() < 0.5
    cluster.clock_error_seconds += -random.uniform(3, 10) if cluster.clocks_went_back else 10 ** random.uniform(1, 5)
    for machine in cluster.alive:
        machine.clock_error_seconds = cluster.clock_error_seconds
    await asyncio.sleep(2 * SYNC_SECONDS * random.random())
    return True


async def slow_replica(strike: Strike) -> bool:
    """It runs only in short bursts, which come too often for its session or its links to end."""
    process, session_seconds = strike.victim.process, strike.cluster.conditions.session_seconds
    for _ in range(strike.random.randint(4, 12)):
        if process.alive:
            process.pause()
            await asyncio.sleep(strike.random.uniform(0.05, 0.5) * session_seconds)
            process.wake()
            await asyncio.sleep(strike.random.uniform(0.001, 0.02))
    return True


async def fill_disk(strike: Strike) -> bool:
    """The store still serves reads. It took effect if it refused a write."""
    ensemble = strike.cluster.ensemble
    if ensemble.full:
        return False
    refused = ensemble.refused_writes
    ensemble.set_full(True)
    await strike.last()
    ensemble.set_full(False)
    return ensemble.refused_writes > refused


async def history_outage(strike: Strike) -> bool:
    """At its longest, it outlasts the time for which the journal is otherwise kept."""
    database, seconds = strike.cluster.conditions.database, strike.random.uniform(1, 7)
    assert database
    calls_before = database.calls_in_outages
    database.go_down(seconds, hangs=strike.random.random() < 0.3)
    await asyncio.sleep(seconds)
    return database.calls_in_outages > calls_before


HISTORY_OUTAGE = "history-outage"

FAULTS: dict[str, Callable[[Strike], Awaitable[bool]]] = {
    "kill": kill,
    "kill-all": kill_all,
    "restart": restart,
    "scale": scale,
    "pause": pause,
    "replace": replace,
    "lose-reply": lose_reply,
    "land-late": land_late,
    "cut-store": cut_store,
    "lag": lag,
    "stall-store": stall_store,
    "lose-quorum": lose_quorum,
    "cut-peers": partial(cut_peers, both_ways=True),
    "cut-peers-one-way": partial(cut_peers, both_ways=False),
    "delay": delay,
    "break-links": break_links,
    "wrong-clock": wrong_clock,
    CLOCK_JUMP: jump_clocks,
    "slow-replica": slow_replica,
    "full-disk": fill_disk,
    HISTORY_OUTAGE: history_outage,
}
BETWEEN_REPLICAS = frozenset(("cut-peers", "cut-peers-one-way", "delay", "break-links", "wrong-clock"))


class RunProgress:
    def __init__(self, history: History) -> None:
        self.answers = 0
        self.placements = 0
        self.faults = 0
        """Those that took effect."""
        self._events = history.events
        self._counted = len(self._events)

    def updated(self) -> "RunProgress":
        for event in self._events[self._counted :]:
            if isinstance(event, Operation):
                self.answers += not (event.in_doubt or is_background(event))
                self.placements += event.status == 201 and is_submission(event) and "tenant" not in event.body
            elif isinstance(event, Fault):
                self.faults += event.took_effect
        self._counted = len(self._events)
        return self


_MOST_FAULTS = 12
_MOST_ANSWERS_BETWEEN = 12
_LOOK_SECONDS = 0.05
_AIM_SECONDS = 0.7
_AT_RANDOM, _SENT, _LANDED, _CALL = "at random", "commit sent", "commit landed", "call sent"
_AIMS = {"lose-reply": (_LANDED, _LANDED, _SENT), "land-late": (_SENT,), "break-links": (_CALL, _SENT)}
_ANY_AIM = _AT_RANDOM, _AT_RANDOM, _SENT, _LANDED, _CALL


class Nemesis:
    """Chooses which fault strikes next, whom, and at what instant."""

    def __init__(
        self, cluster: SimulatedCluster, recorder: Recorder, random: Random, kinds: Sequence[str], stretch: int
    ) -> None:
        """The calls between faults are multiplied by `stretch`, for a run that has more clients."""
        self._stretch = stretch
        self._cluster = cluster
        self._recorder = recorder
        self._random = random
        self._kinds = kinds
        self._tally = RunProgress(recorder.history)
        self._overlap_chance = random.choice((0.0, 0.3, 0.6))

    async def run(self, stopping: Callable[[], bool]) -> None:
        """Returns with every fault healed."""
        while self._tally.updated().faults < _MOST_FAULTS:
            await self._rest(stopping)
            if stopping():
                break
            starts = [0.0]
            if self._random.random() < self._overlap_chance:
                starts.append(self._random.random() ** 2 * self._cluster.conditions.session_seconds)
            await asyncio.gather(*map(self._strike, starts))
            if not self._cluster.alive:
                self._cluster.start()

    async def _rest(self, stopping: Callable[[], bool]) -> None:
        """Counted in answers, not seconds: a cluster that never gets to work has nothing to get wrong."""
        enough = self._tally.answers + self._random.randint(0, self._stretch * _MOST_ANSWERS_BETWEEN)
        while not stopping() and self._tally.updated().answers < enough:
            await asyncio.sleep(self._random.uniform(0, 2 * _LOOK_SECONDS))

    async def _strike(self, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        kind = self._random.choice(self._kinds)
        aim = self._random.choice(_AIMS.get(kind, _ANY_AIM))
        process = await self._wait_for(aim)
        serving = [machine for machine in self._cluster.alive if machine.serving]
        if not serving:
            return
        aimed_at = [machine for machine in serving if machine.process is process]
        victim, started = self._random.choice(aimed_at or serving), self._recorder.now()
        took_effect = await FAULTS[kind](Strike(self._cluster, victim, self._random))
        detail = aim if aimed_at else _AT_RANDOM
        self._recorder.add(Fault(kind, victim.name, started, self._recorder.now(), took_effect, detail))

    async def _wait_for(self, aim: str) -> VirtualProcess | None:
        ensemble, chance = self._cluster.ensemble, self._random.random()
        if aim == _CALL:
            end = await self._cluster.network.sent.next(_is_write if chance < 0.7 else _is_hold, _AIM_SECONDS)
            return end.process if end else None
        if aim == _AT_RANDOM:
            return None
        moment = ensemble.sent if aim == _SENT else ensemble.landed
        wanted = _writes_several_hosts if chance < 0.4 else _writes_a_request if chance < 0.8 else _writes
        return await moment.next(wanted, _AIM_SECONDS)


def _writes(ops: Sequence[Op]) -> bool:
    return not all(isinstance(op, Check) for op in ops)


def _writes_a_request(ops: Sequence[Op]) -> bool:
    return any(op.path.startswith(REQUESTS) for op in ops)


def _writes_several_hosts(ops: Sequence[Op]) -> bool:
    """Or places a request on several, whatever else it writes."""
    written = (op for op in ops if isinstance(op, Create | Put) and op.path.startswith(f"{REQUESTS}/"))
    records = (live_request(Node(op.data, 0)) for op in written)
    return sum(op.path.startswith(USAGE) for op in ops) > 1 or any(each and len(each.hosts) > 1 for each in records)


def _methods(frame: bytes) -> set[str]:
    return {message.name for message in unpack_frame(frame) if message.kind in (MessageKind.CALL, MessageKind.NOTICE)}


def _is_write(frame: bytes) -> bool:
    writes = calls.PLACE, calls.COORDINATE, calls.RELEASE, calls.DESCRIBE_HOSTS, calls.CHANGE_HOST
    return not _methods(frame).isdisjoint(method.name for method in writes)


def _is_hold(frame: bytes) -> bool:
    return not _methods(frame).isdisjoint((calls.HOLD.name, calls.SETTLE.name))
