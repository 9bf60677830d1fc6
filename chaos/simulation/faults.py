"""The faults. Each strikes one replica, or everything, and has healed when it returns whether it took effect."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from random import Random

from chaos.simulation.cluster import SimulatedCluster
from chaos.simulation.machine import Machine
from chaos.simulation.network import Path

_MOST_REPLICAS = 5


@dataclass(frozen=True)
class Strike:
    cluster: SimulatedCluster
    victim: Machine
    random: Random

    def span(self) -> float:
        """As often within the session timeout as past it."""
        short = self.random.random() < 0.5
        return self.cluster.climate.session_seconds * self.random.uniform(*(0.05, 0.9) if short else (1.1, 2.5))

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


async def _restart_later(strike: Strike, machines: list[Machine]) -> bool:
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
    await asyncio.sleep(strike.cluster.climate.session_seconds)
    await strike.last()
    strike.victim.process.wake()
    if len(strike.cluster.alive) > strike.cluster.climate.replicas:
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
    """Only ever a minority's: most clocks together would move the cluster's time, which the checker takes as steady."""
    victim = strike.victim
    alone = len(victim.replica.context.membership.ring.members) < 2 or not victim.replica.ready
    if alone or any(machine.clock_error_seconds for machine in strike.cluster.alive):
        return False
    victim.clock_error_seconds = strike.random.choice((-1, 1)) * 10 ** strike.random.uniform(1, 5)
    await strike.last()
    victim.clock_error_seconds = 0.0
    return True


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
}
BETWEEN_REPLICAS = frozenset(("cut-peers", "cut-peers-one-way", "delay", "break-links", "wrong-clock"))
