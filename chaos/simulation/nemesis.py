"""Choose which fault strikes next, whom, and at what instant."""

import asyncio
from collections.abc import Callable, Sequence
from random import Random

from chaos.history import Fault, Recorder
from chaos.simulation.cluster import SimulatedCluster
from chaos.simulation.faults import FAULTS, Strike
from chaos.simulation.loop import Process
from chaos.simulation.tally import Tally
from coordinator import calls
from ring.frames import Kind, unpack_frame
from ring.store import Check, Create, Node, Op, Put
from scheduler.records import REQUESTS, USAGE, live_request

_MOST_FAULTS = 12
_MOST_ANSWERS_BETWEEN = 12
_LOOK_SECONDS = 0.05
_AIM_SECONDS = 0.7
_AT_RANDOM, _SENT, _LANDED, _CALL = "at random", "commit sent", "commit landed", "call sent"
_AIMS = {"lose-reply": (_LANDED, _LANDED, _SENT), "land-late": (_SENT,), "break-links": (_CALL, _SENT)}
_ANY_AIM = _AT_RANDOM, _AT_RANDOM, _SENT, _LANDED, _CALL


class Nemesis:
    def __init__(
        self, cluster: SimulatedCluster, recorder: Recorder, random: Random, kinds: Sequence[str], stretch: int
    ) -> None:
        """The calls between faults are multiplied by `stretch`, for a run that has more clients."""
        self._stretch = stretch
        self._cluster = cluster
        self._recorder = recorder
        self._random = random
        self._kinds = kinds
        self._tally = Tally(recorder.history)
        self._overlap_chance = random.choice((0.0, 0.3, 0.6))

    async def run(self, stopping: Callable[[], bool]) -> None:
        """Returns with every fault healed."""
        while self._tally.updated().faults < _MOST_FAULTS:
            await self._rest(stopping)
            if stopping():
                break
            starts = [0.0]
            if self._random.random() < self._overlap_chance:
                starts.append(self._random.random() ** 2 * self._cluster.climate.session_seconds)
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

    async def _wait_for(self, aim: str) -> Process | None:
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
    return {message.name for message in unpack_frame(frame) if message.kind in (Kind.CALL, Kind.NOTICE)}


def _is_write(frame: bytes) -> bool:
    writes = calls.PLACE, calls.COORDINATE, calls.RELEASE, calls.DESCRIBE_HOSTS, calls.CHANGE_HOST
    return not _methods(frame).isdisjoint(method.name for method in writes)


def _is_hold(frame: bytes) -> bool:
    return not _methods(frame).isdisjoint((calls.HOLD.name, calls.SETTLE.name))
