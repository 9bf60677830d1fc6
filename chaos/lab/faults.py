"""Faults on real processes: what each does, and what triggers it.

Each function injects its fault, undoes it, and says whether it took effect.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from random import Random

from chaos.lab import machine_faults
from chaos.lab.proxy import (
    ZOOKEEPER,
    Connection,
    Direction,
    Proxy,
    asks_for_a_hold,
    call_number,
    commits_a_request,
    is_answer,
    link_messages,
    settles_a_hold,
)
from chaos.lab.schedule import FaultOutcome
from chaos.lab.target import eventually
from chaos.lab.testbed import SESSION_SECONDS, Testbed
from ringyard.local.process import Process

_TRIGGER_SECONDS = 8.0

Trigger = Callable[[Connection, Direction, bytes], bool]


async def on_trigger(proxy: Proxy, trigger: Trigger, act: Callable[[Connection], object]) -> Connection | None:
    """Returns the connection on which the moment came, if it did."""
    hit: list[Connection] = []
    done = asyncio.Event()

    def tap(connection: Connection, way: Direction, frame: bytes) -> None:
        if not hit and trigger(connection, way, frame):
            hit.append(connection)
            act(connection)
            done.set()

    with proxy.tap(tap), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_TRIGGER_SECONDS):
            await done.wait()
    return hit[0] if hit else None


class HoldGranted:
    """An owner answers the coordinator's call for a hold, so the hold is out and nothing is committed."""

    def __init__(self) -> None:
        self._asked: set[tuple[Connection, int]] = set()

    def __call__(self, connection: Connection, way: Direction, frame: bytes) -> bool:
        if connection.callee == ZOOKEEPER:
            return False
        messages = link_messages(frame)
        self._asked.update((connection, each.number) for each in messages if asks_for_a_hold(each))
        return any(is_answer(each) and (connection, each.number) in self._asked for each in messages)


class CommitUnderHold:
    """The coordinator sends a commit while a hold that it was granted is not yet settled."""

    def __init__(self) -> None:
        self._granted = HoldGranted()
        self._holder: str | None = None

    def __call__(self, connection: Connection, way: Direction, frame: bytes) -> bool:
        if connection.callee == ZOOKEEPER:
            return way[0] == self._holder and commits_a_request(frame)
        if self._granted(connection, way, frame):
            self._holder = connection.caller
        elif way[0] == self._holder and any(map(settles_a_hold, link_messages(frame))):
            self._holder = None
        return False


class CommitAnswered:
    """ZooKeeper answers a transaction that writes a request, so it has been decided and its sender does not know."""

    def __init__(self) -> None:
        self._sent: set[tuple[Connection, bytes]] = set()

    def __call__(self, connection: Connection, way: Direction, frame: bytes) -> bool:
        if way[1] == ZOOKEEPER and commits_a_request(frame):
            self._sent.add((connection, call_number(frame)))
        return way[0] == ZOOKEEPER and (connection, call_number(frame)) in self._sent


def commit_sent(_connection: Connection, way: Direction, frame: bytes) -> bool:
    return way[1] == ZOOKEEPER and commits_a_request(frame)


_WAIT_SECONDS = 30.0


async def kill_shard(bed: Testbed, random: Random) -> FaultOutcome:
    name = random.choice([each for each in bed.members if each != bed.ownership.coordinator] or bed.members)
    return FaultOutcome(name, await _kill_for_a_while(bed, random, bed.replica(name)))


async def kill_coordinator(bed: Testbed, random: Random) -> FaultOutcome:
    trigger, moment = _mid_reservation(random)
    hit = await on_trigger(bed.proxy, trigger, lambda connection: bed.kill(bed.replica(connection.caller)))
    if hit is None:
        return FaultOutcome(bed.ownership.coordinator, False, "no hold was seen")
    await _kill_for_a_while(bed, random, bed.replica(hit.caller))
    return FaultOutcome(hit.caller, True, moment)


async def kill_all(bed: Testbed, random: Random) -> FaultOutcome:
    return FaultOutcome("all replicas", await _kill_for_a_while(bed, random, *map(bed.replica, bed.members)))


async def pause(bed: Testbed, random: Random) -> FaultOutcome:
    name, detail = random.choice(bed.members), ""
    trigger, moment = _mid_reservation(random)
    triggered = random.random() < 0.3 and len(bed.members) > 1
    if triggered and (hit := await on_trigger(bed.proxy, trigger, lambda each: bed.replica(each.caller).pause())):
        name, detail = hit.caller, moment
    process = bed.replica(name)
    process.pause()

    async def replaced() -> bool:
        return name not in bed.ownership.hosts

    if len(bed.members) > 1:
        expired = await eventually(replaced, 5 * SESSION_SECONDS)
        await asyncio.sleep(random.uniform(0.5, 2))  # Its hosts change while it sleeps.
        process.resume()
    else:  # Nobody else can tell; it shows when the replica has to join again.
        epoch = bed.ownership.epoch
        await asyncio.sleep(2 * SESSION_SECONDS)
        process.resume()
        expired = await eventually(bed.is_healthy, _WAIT_SECONDS) and bed.ownership.epoch > epoch
    return FaultOutcome(name, expired, detail if expired else "its session was not seen to expire")


async def rolling_restart(bed: Testbed, random: Random) -> FaultOutcome:
    names, restarted = random.sample(bed.members, len(bed.members)), True
    for name in names:
        await eventually(bed.is_healthy, _WAIT_SECONDS)
        restarted &= await bed.terminate(bed.replica(name))
        bed.start(bed.replica(name))
    return FaultOutcome(", ".join(names), restarted)


async def scale_up(bed: Testbed, random: Random) -> FaultOutcome:
    if len(bed.members) > bed.size:
        await _remove_replica(bed, random)
    name = await bed.add_replica()

    async def joined() -> bool:
        return name in bed.ownership.hosts and await bed.is_healthy()

    return FaultOutcome(name, await eventually(joined, _WAIT_SECONDS), f"{len(bed.members)} in the ring now")


async def scale_down(bed: Testbed, random: Random) -> FaultOutcome:
    if len(bed.members) < bed.size or len(bed.members) <= 2:
        await scale_up(bed, random)
    name, stopped = await _remove_replica(bed, random)
    return FaultOutcome(name, stopped, f"{len(bed.members)} in the ring now")


async def zookeeper_leader(bed: Testbed, random: Random) -> FaultOutcome:
    leader = await bed.zookeeper_leader()
    if leader is None:
        return FaultOutcome(ZOOKEEPER, False, "it had no leader")
    return FaultOutcome(leader.name, await _kill_for_a_while(bed, random, leader))


async def zookeeper_quorum(bed: Testbed, random: Random) -> FaultOutcome:
    majority = random.sample(bed.zookeeper, len(bed.zookeeper) // 2 + 1)
    killed = await _kill_for_a_while(bed, random, *majority)
    return FaultOutcome(ZOOKEEPER, killed, f"{len(majority)} of {len(bed.zookeeper)} nodes")


async def cut_zookeeper(bed: Testbed, random: Random) -> FaultOutcome:
    return await _cut(bed, random, random.choice(bed.members), [ZOOKEEPER], ZOOKEEPER)


async def cut_peers(bed: Testbed, random: Random) -> FaultOutcome:
    name = random.choice(bed.members)
    peers = [each for each in bed.members if each != name]
    if peers and random.random() < 0.3:
        peers = [random.choice(peers)]
    return await _cut(bed, random, name, peers, ", ".join(peers))


async def delay(bed: Testbed, random: Random) -> FaultOutcome:
    name, seconds = random.choice(bed.members), random.uniform(0.02, 0.4)
    others = [each for each in (*bed.members, ZOOKEEPER) if each != name]
    slow = random.sample(others, random.randint(1, len(others)))
    with bed.proxy.impair([way for other in slow for way in ((name, other), (other, name))], seconds) as impairment:
        await asyncio.sleep(random.uniform(1, 4))
    return FaultOutcome(name, impairment.frames > 0, f"{seconds * 1000:.0f} ms to and from {', '.join(slow)}")


async def drop_commit(bed: Testbed, random: Random) -> FaultOutcome:
    answered = random.random() < 0.7
    hit = await on_trigger(bed.proxy, CommitAnswered() if answered else commit_sent, Connection.drop)
    if hit is None:
        return FaultOutcome(ZOOKEEPER, False, "no commit was seen")
    return FaultOutcome(hit.caller, True, "the answer was lost" if answered else "the commit itself was lost")


async def _kill_for_a_while(bed: Testbed, random: Random, *processes: Process) -> bool:
    """Sometimes for less than a session, so that a replica starts while its old session still holds its name."""
    killed = bed.kill(*processes)
    await asyncio.sleep(random.uniform(0.1, 2) * SESSION_SECONDS)
    bed.start(*processes)
    return killed


def _mid_reservation(random: Random) -> tuple[Trigger, str]:
    if random.random() < 0.5:
        return HoldGranted(), "as a hold was granted"
    return CommitUnderHold(), "as it sent a commit, with holds out"


async def _remove_replica(bed: Testbed, random: Random) -> tuple[str, bool]:
    name = random.choice(bed.members)
    stopped = await bed.terminate(bed.replica(name))
    bed.members.remove(name)
    return name, stopped


async def _cut(bed: Testbed, random: Random, name: str, others: list[str], shown: str) -> FaultOutcome:
    outward: list[Direction] = [(name, other) for other in others]
    inward: list[Direction] = [(other, name) for other in others]
    ways, how = random.choice([(outward + inward, "to and from"), (outward, "to"), (inward, "from")])
    with bed.proxy.impair(ways) as impairment:
        await asyncio.sleep(random.uniform(0.5, 3) * SESSION_SECONDS)
    return FaultOutcome(name, impairment.frames > 0, f"nothing {how} {shown}")


INJECTORS: dict[str, Callable[[Testbed, Random], Awaitable[FaultOutcome]]] = {
    inject.__name__.replace("_", "-"): inject
    for inject in (
        kill_shard,
        kill_coordinator,
        kill_all,
        pause,
        rolling_restart,
        scale_up,
        scale_down,
        zookeeper_leader,
        zookeeper_quorum,
        cut_zookeeper,
        cut_peers,
        delay,
        drop_commit,
        machine_faults.wrong_clock,
        machine_faults.jump_clocks,
        machine_faults.slow_replica,
        machine_faults.zookeeper_disk,
        machine_faults.embedded_disk,
        machine_faults.history_outage,
    )
}
