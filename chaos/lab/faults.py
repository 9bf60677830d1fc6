"""Each fault strikes, undoes what it did, and says whether it took effect."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random
from typing import NamedTuple

from chaos.lab import aiming
from chaos.lab.proxy import ZOOKEEPER, Connection, Way
from chaos.lab.testbed import SESSION_SECONDS, Testbed, eventually
from ringyard.local.process import Process

_WAIT_SECONDS = 30.0


class Outcome(NamedTuple):
    target: str
    took_effect: bool
    detail: str = ""


async def kill_shard(bed: Testbed, random: Random) -> Outcome:
    name = random.choice([each for each in bed.members if each != bed.ownership.coordinator] or bed.members)
    return Outcome(name, await _kill_for_a_while(bed, random, bed.replica(name)))


async def kill_coordinator(bed: Testbed, random: Random) -> Outcome:
    trigger, moment = _mid_reservation(random)
    struck = await aiming.strike(bed.proxy, trigger, lambda connection: bed.kill(bed.replica(connection.caller)))
    if struck is None:
        return Outcome(bed.ownership.coordinator, False, "no hold was seen")
    await _kill_for_a_while(bed, random, bed.replica(struck.caller))
    return Outcome(struck.caller, True, moment)


async def kill_all(bed: Testbed, random: Random) -> Outcome:
    return Outcome("all replicas", await _kill_for_a_while(bed, random, *map(bed.replica, bed.members)))


async def pause(bed: Testbed, random: Random) -> Outcome:
    name, detail = random.choice(bed.members), ""
    trigger, moment = _mid_reservation(random)
    aimed = random.random() < 0.3 and len(bed.members) > 1
    if aimed and (struck := await aiming.strike(bed.proxy, trigger, lambda each: bed.replica(each.caller).pause())):
        name, detail = struck.caller, moment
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
        expired = await eventually(bed.is_whole, _WAIT_SECONDS) and bed.ownership.epoch > epoch
    return Outcome(name, expired, detail if expired else "its session was not seen to expire")


async def rolling_restart(bed: Testbed, random: Random) -> Outcome:
    names, restarted = random.sample(bed.members, len(bed.members)), True
    for name in names:
        await eventually(bed.is_whole, _WAIT_SECONDS)
        restarted &= await bed.terminate(bed.replica(name))
        bed.start(bed.replica(name))
    return Outcome(", ".join(names), restarted)


async def scale_up(bed: Testbed, random: Random) -> Outcome:
    if len(bed.members) > bed.size:
        await _remove_replica(bed, random)
    name = await bed.add_replica()

    async def joined() -> bool:
        return name in bed.ownership.hosts and await bed.is_whole()

    return Outcome(name, await eventually(joined, _WAIT_SECONDS), f"{len(bed.members)} in the ring now")


async def scale_down(bed: Testbed, random: Random) -> Outcome:
    if len(bed.members) < bed.size or len(bed.members) <= 2:
        await scale_up(bed, random)
    name, stopped = await _remove_replica(bed, random)
    return Outcome(name, stopped, f"{len(bed.members)} in the ring now")


async def zookeeper_leader(bed: Testbed, random: Random) -> Outcome:
    leader = await bed.zookeeper_leader()
    if leader is None:
        return Outcome(ZOOKEEPER, False, "it had no leader")
    return Outcome(leader.name, await _kill_for_a_while(bed, random, leader))


async def zookeeper_quorum(bed: Testbed, random: Random) -> Outcome:
    majority = random.sample(bed.zookeeper, len(bed.zookeeper) // 2 + 1)
    killed = await _kill_for_a_while(bed, random, *majority)
    return Outcome(ZOOKEEPER, killed, f"{len(majority)} of {len(bed.zookeeper)} nodes")


async def cut_zookeeper(bed: Testbed, random: Random) -> Outcome:
    return await _cut(bed, random, random.choice(bed.members), [ZOOKEEPER], ZOOKEEPER)


async def cut_peers(bed: Testbed, random: Random) -> Outcome:
    name = random.choice(bed.members)
    peers = [each for each in bed.members if each != name]
    if peers and random.random() < 0.3:
        peers = [random.choice(peers)]
    return await _cut(bed, random, name, peers, ", ".join(peers))


async def delay(bed: Testbed, random: Random) -> Outcome:
    name, seconds = random.choice(bed.members), random.uniform(0.02, 0.4)
    others = [each for each in (*bed.members, ZOOKEEPER) if each != name]
    slow = random.sample(others, random.randint(1, len(others)))
    with bed.proxy.hinder([way for other in slow for way in ((name, other), (other, name))], seconds) as hindrance:
        await asyncio.sleep(random.uniform(1, 4))
    return Outcome(name, hindrance.frames > 0, f"{seconds * 1000:.0f} ms to and from {', '.join(slow)}")


async def drop_commit(bed: Testbed, random: Random) -> Outcome:
    answered = random.random() < 0.7
    struck = await aiming.strike(
        bed.proxy, aiming.CommitAnswered() if answered else aiming.commit_sent, Connection.drop
    )
    if struck is None:
        return Outcome(ZOOKEEPER, False, "no commit was seen")
    return Outcome(struck.caller, True, "the answer was lost" if answered else "the commit itself was lost")


async def _kill_for_a_while(bed: Testbed, random: Random, *processes: Process) -> bool:
    """Sometimes for less than a session, so that a replica meets its own ghost."""
    killed = bed.kill(*processes)
    await asyncio.sleep(random.uniform(0.1, 2) * SESSION_SECONDS)
    bed.start(*processes)
    return killed


def _mid_reservation(random: Random) -> tuple[aiming.Trigger, str]:
    if random.random() < 0.5:
        return aiming.HoldGranted(), "as a hold was granted"
    return aiming.CommitUnderHold(), "as it sent a commit, with holds out"


async def _remove_replica(bed: Testbed, random: Random) -> tuple[str, bool]:
    name = random.choice(bed.members)
    stopped = await bed.terminate(bed.replica(name))
    bed.members.remove(name)
    return name, stopped


async def _cut(bed: Testbed, random: Random, name: str, others: list[str], shown: str) -> Outcome:
    outward: list[Way] = [(name, other) for other in others]
    inward: list[Way] = [(other, name) for other in others]
    ways, how = random.choice([(outward + inward, "to and from"), (outward, "to"), (inward, "from")])
    with bed.proxy.hinder(ways) as hindrance:
        await asyncio.sleep(random.uniform(0.5, 3) * SESSION_SECONDS)
    return Outcome(name, hindrance.frames > 0, f"nothing {how} {shown}")


STRIKES: dict[str, Callable[[Testbed, Random], Awaitable[Outcome]]] = {
    strike.__name__.replace("_", "-"): strike
    for strike in (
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
    )
}
