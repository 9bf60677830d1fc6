"""The schedule of faults: which strike together, in what order, and for how long. It is drawn from the seed."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from random import Random
from typing import NamedTuple

import msgspec

from chaos.history import Fault
from chaos.lab.target import Target, eventually
from chaos.plan import NETWORK_FAULTS, RESTARTING_FAULTS, SCENARIOS, RunOptions

_OVERLAP_CHANCE = 0.3
_MISSES_IN_A_ROW = 5
_RECOVERY_SECONDS = 120.0


class FaultOutcome(NamedTuple):
    target: str
    took_effect: bool
    detail: str = ""


Strikes = Mapping[str, Callable[[Random], Awaitable[FaultOutcome]]]
"""By name. Each strikes, undoes what it did, and says whether it took effect."""


def rounds(kinds: Sequence[str], random: Random) -> Iterator[list[str]]:
    """The faults that strike together. Each kind leads once before any leads again."""
    while True:
        for kind in random.sample(kinds, len(kinds)):
            companions = [each for each in kinds if each in NETWORK_FAULTS and each != kind]
            overlap = companions and random.random() < _OVERLAP_CHANCE
            yield [kind, random.choice(companions)] if overlap else [kind]


async def inflict(plan: RunOptions, target: Target, strikes: Strikes, announce: Callable[[str], None]) -> None:
    """Returns with every fault undone. On a slow machine it runs over, until enough faults have taken effect."""
    loop, random, recorder = asyncio.get_running_loop(), Random(f"faults {plan.seed}"), target.recorder
    deadline, wanted, misses = loop.time() + plan.seconds, plan.min_faults, 0
    restarts_end = deadline - SCENARIOS[plan.scenario].share_without_restarts * plan.seconds
    spared = restarts_end < deadline and not RESTARTING_FAULTS.issuperset(strikes)

    async def strike(kind: str, chance: Random) -> Fault:
        started = recorder.now()
        outcome = await strikes[kind](chance)
        return Fault(kind, outcome.target, started, recorder.now(), outcome.took_effect, outcome.detail)

    await asyncio.sleep(min(3, plan.seconds / 4))  # The cluster fills up first.
    for kinds in rounds(list(strikes), random):
        if spared and loop.time() > restarts_end and kinds[0] in RESTARTING_FAULTS:
            continue
        announce(" and ".join(kinds))
        async with asyncio.TaskGroup() as group:
            struck = [group.create_task(strike(kind, Random(random.getrandbits(64)))) for kind in kinds]
        announce("recovering")
        healed, recovered = recorder.now(), None
        try:
            recovered = recorder.now() if await eventually(target.is_whole, _RECOVERY_SECONDS) else None
        finally:
            for each in struck:
                recorder.add(msgspec.structs.replace(each.result(), recovered=recovered, healed=healed))
        announce("calm")
        await asyncio.sleep(random.uniform(0.5, 2.5))
        felt = [each.result().took_effect for each in struck]
        wanted, misses = wanted - sum(felt), 0 if any(felt) else misses + 1
        if loop.time() > deadline and (wanted <= 0 or misses >= _MISSES_IN_A_ROW):
            return
