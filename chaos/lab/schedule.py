"""The schedule of faults: which are injected together, in what order, and for how long. It is drawn from the seed."""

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


Injectors = Mapping[str, Callable[[Random], Awaitable[FaultOutcome]]]
"""By name. Each injects its fault, undoes it, and says whether it took effect."""


def rounds(kinds: Sequence[str], random: Random) -> Iterator[list[str]]:
    """The faults that are injected together. Each kind leads once before any leads again."""
    while True:
        for kind in random.sample(kinds, len(kinds)):
            companions = [each for each in kinds if each in NETWORK_FAULTS and each != kind]
            overlap = companions and random.random() < _OVERLAP_CHANCE
            yield [kind, random.choice(companions)] if overlap else [kind]


async def inject_faults(
    plan: RunOptions, target: Target, injectors: Injectors, announce: Callable[[str], None]
) -> None:
    """Returns with every fault undone.

    On a slow machine it runs over, until enough faults have taken effect. It stops if the cluster does not recover.
    """
    loop, random, recorder = asyncio.get_running_loop(), Random(f"faults {plan.seed}"), target.recorder
    deadline, wanted, misses = loop.time() + plan.seconds, plan.min_faults, 0
    restarts_end = deadline - SCENARIOS[plan.scenario].share_without_restarts * plan.seconds
    restarts_stop = restarts_end < deadline and not RESTARTING_FAULTS.issuperset(injectors)

    async def inject(kind: str, chance: Random) -> Fault:
        started = recorder.now()
        outcome = await injectors[kind](chance)
        return Fault(kind, outcome.target, started, recorder.now(), outcome.took_effect, outcome.detail)

    await asyncio.sleep(min(3, plan.seconds / 4))  # The cluster fills up first.
    for kinds in rounds(list(injectors), random):
        if restarts_stop and loop.time() > restarts_end and kinds[0] in RESTARTING_FAULTS:
            continue
        announce(" and ".join(kinds))
        async with asyncio.TaskGroup() as group:
            injected = [group.create_task(inject(kind, Random(random.getrandbits(64)))) for kind in kinds]
        announce("recovering")
        healed, recovered = recorder.now(), None
        try:
            recovered = recorder.now() if await eventually(target.is_healthy, _RECOVERY_SECONDS) else None
        finally:
            for each in injected:
                recorder.add(msgspec.structs.replace(each.result(), recovered=recovered, healed=healed))
        if recovered is None:
            return
        announce("between faults")
        await asyncio.sleep(random.uniform(0.5, 2.5))
        effective = [each.result().took_effect for each in injected]
        wanted, misses = wanted - sum(effective), 0 if any(effective) else misses + 1
        if loop.time() > deadline and (wanted <= 0 or misses >= _MISSES_IN_A_ROW):
            return
