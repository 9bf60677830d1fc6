"""Draw faults from the seed, strike, and wait for the cluster to recover."""

import asyncio
from collections.abc import Callable, Iterator, Sequence
from random import Random

import msgspec

from chaos.history import Fault, Recorder
from chaos.lab.faults import STRIKES
from chaos.lab.testbed import Testbed, eventually
from chaos.plan import NETWORK_FAULTS, Plan

_OVERLAP_CHANCE = 0.3
_MISSES_IN_A_ROW = 5
_RECOVERY_SECONDS = 60.0


def rounds(kinds: Sequence[str], random: Random) -> Iterator[list[str]]:
    """The faults that strike together. Each kind leads once before any leads again."""
    while True:
        for kind in random.sample(kinds, len(kinds)):
            companions = [each for each in kinds if each in NETWORK_FAULTS and each != kind]
            overlap = companions and random.random() < _OVERLAP_CHANCE
            yield [kind, random.choice(companions)] if overlap else [kind]


async def inflict(plan: Plan, bed: Testbed, recorder: Recorder, announce: Callable[[str], None]) -> None:
    """Returns with every fault undone. On a slow machine it runs over, until enough faults have taken effect."""
    loop, random = asyncio.get_running_loop(), Random(f"faults {plan.seed}")
    deadline, wanted, misses = loop.time() + plan.seconds, plan.min_faults, 0

    async def strike(kind: str, chance: Random) -> Fault:
        started = recorder.now()
        outcome = await STRIKES[kind](bed, chance)
        return Fault(kind, outcome.target, started, recorder.now(), outcome.took_effect, outcome.detail)

    await asyncio.sleep(min(3, plan.seconds / 4))  # The cluster fills up first.
    for kinds in rounds(plan.faults, random):
        announce(" and ".join(kinds))
        async with asyncio.TaskGroup() as group:
            strikes = [group.create_task(strike(kind, Random(random.getrandbits(64)))) for kind in kinds]
        announce("recovering")
        healed, recovered = recorder.now(), None
        try:
            recovered = recorder.now() if await eventually(bed.is_whole, _RECOVERY_SECONDS) else None
        finally:
            for each in strikes:
                recorder.add(msgspec.structs.replace(each.result(), recovered=recovered, healed=healed))
        announce("calm")
        await asyncio.sleep(random.uniform(0.5, 2.5))
        felt = [each.result().took_effect for each in strikes]
        wanted, misses = wanted - sum(felt), 0 if any(felt) else misses + 1
        if loop.time() > deadline and (wanted <= 0 or misses >= _MISSES_IN_A_ROW):
            return
