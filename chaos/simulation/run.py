"""Simulation runs: one seed, or many."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from random import Random

from chaos.checker import Judgement, Verdict, check
from chaos.history import Fault, History, Operation, Ownership, Recorder
from chaos.simulation.cluster import SimulatedCluster, draw_conditions
from chaos.simulation.database import SimulatedDatabase
from chaos.simulation.faults import BETWEEN_REPLICAS, FAULTS, HISTORY_OUTAGE, Nemesis, RunProgress
from chaos.simulation.loop import LoopStuck, VirtualLoop
from chaos.workload import FEATURES, LIFECYCLE_FEATURES, Size, Workload

LEAST_PLACEMENTS = 10
_ANSWERS = 55
_PLAIN_CHANCE = 0.3
_FEATURE_CHANCES = {"queue": 0.8, "order": 0.35, "guarantees": 0.35}
_JOURNAL_GC_SECONDS = 30.0  # The journal is kept for ten passes, and no follower may fall behind it.
_USUAL_SECONDS, _LONGEST_SECONDS = 60.0, 300.0  # Longer only to get the placements that a verdict needs.
_LOOK_SECONDS = 0.25
_PACKAGES = "ring", "scheduler", "coordinator", "ringyard", "chaos", "asyncio"


@dataclasses.dataclass(frozen=True)
class Run:
    seed: int
    history: History
    judgement: Judgement
    log: list[str]
    """What the replicas logged, by the virtual clock."""
    errors: list[str]
    """The log's errors, such as an exception that nothing expected. They fail a run whatever its clients saw."""

    @property
    def passed(self) -> bool:
        return self.judgement.verdict is Verdict.VALID and not self.errors

    @property
    def cause(self) -> str:
        """Why it did not pass, in one line."""
        found = [f"{each.kind}: {each.summary}" for each in self.judgement.violations]
        logged = [f"a replica logged {error.splitlines()[-1].strip()}" for error in self.errors]
        return next(iter(found + logged + self.judgement.doubts), "")


def simulate(seed: int, faults: Sequence[str] = (), lifecycle: Sequence[str] | None = None) -> Run:
    """Without `faults`, the seed chooses a few kinds. Without `lifecycle`, it chooses that workload's features."""
    features = _draw_lifecycle(Random(f"lifecycle {seed}")) if lifecycle is None else tuple(lifecycle)
    if HISTORY_OUTAGE in faults and "history" not in features:
        features = (*features, "history")
    loop = VirtualLoop()
    recorder = Recorder(
        {"mode": "simulation", "seed": seed, "faults": list(faults), "lifecycle": list(features)}, loop.time
    )
    with _listening(loop) as log:
        try:
            loop.run(_run(Random(seed), faults, features, recorder))
        except LoopStuck as error:
            log.errors.append(str(error))
    judgement = check(recorder.history, least_placements=LEAST_PLACEMENTS)
    return Run(seed, recorder.history, judgement, log.lines, log.errors)


async def _run(random: Random, faults: Sequence[str], lifecycle: tuple[str, ...], recorder: Recorder) -> None:
    def chance() -> Random:
        return Random(random.getrandbits(64))

    conditions = draw_conditions(random)
    kinds = faults or _draw_faults(random, lifecycle)
    if conditions.replicas == 1:
        if BETWEEN_REPLICAS.issuperset(kinds):  # Or no fault could take effect.
            conditions = dataclasses.replace(conditions, replicas=2)
        elif not faults:  # Only a replica that thinks itself alone has no peer to tell it of a new ring.
            kinds = [*kinds, "replace"]
    if "events" in lifecycle:
        conditions = dataclasses.replace(conditions, gc_seconds=_JOURNAL_GC_SECONDS)
    if "history" in lifecycle:
        conditions = dataclasses.replace(conditions, database=SimulatedDatabase(chance()))
    stretch = 5 if lifecycle else 1
    cluster = SimulatedCluster(conditions, chance())
    workload = Workload(cluster, recorder, chance(), _draw_size(random, lifecycle))
    nemesis = Nemesis(cluster, recorder, chance(), kinds, stretch)
    await cluster.form()
    if await workload.set_up():
        await asyncio.gather(
            workload.drive(),
            nemesis.run(lambda: workload.stopping),
            _oversee(cluster, workload, recorder, stretch * _ANSWERS),
        )
        await workload.finish()
    await workload.aclose()
    recorder.close()


def _draw_lifecycle(random: Random) -> tuple[str, ...]:
    if random.random() < _PLAIN_CHANCE:
        return ()
    return tuple(feature for feature in LIFECYCLE_FEATURES if random.random() < _FEATURE_CHANCES.get(feature, 0.5))


def _draw_faults(random: Random, lifecycle: tuple[str, ...]) -> list[str]:
    kinds = [kind for kind in FAULTS if kind != HISTORY_OUTAGE or "history" in lifecycle]
    return random.sample(kinds, random.randint(1, 5))


def _draw_size(random: Random, lifecycle: tuple[str, ...]) -> Size:
    return Size(
        hosts=random.randint(4, 6),
        clients=2 if lifecycle else random.randint(2, 5),
        seats=random.randint(1, 2),
        rate=random.choice((25, 50)),
        patience=8.0,
        seat_seconds=random.choice((0.2, 0.6)),
        recovery_seconds=60.0,
        features=tuple(feature for feature in FEATURES if random.random() < 0.5),
        lifecycle=lifecycle,
        lifecycle_pace=3,
        grace_seconds=1.5,
    )


async def _oversee(cluster: SimulatedCluster, workload: Workload, recorder: Recorder, answers: int) -> None:
    """Note each new ring, and stop the clients once the run has done enough to mean something."""
    tally, epoch = RunProgress(recorder.history), -1
    for looks in range(int(_LONGEST_SECONDS / _LOOK_SECONDS)):
        if (ring := cluster.latest_ring()).epoch > epoch:
            epoch = ring.epoch
            owned = Counter(map(ring.owner, cluster.host_names()))
            recorder.add(Ownership(recorder.now(), epoch, ring.coordinator, {n: owned[n] for n in ring.members}))
        has_all = tally.updated().answers >= answers and tally.faults >= 2
        if tally.placements >= LEAST_PLACEMENTS and (has_all or looks * _LOOK_SECONDS >= _USUAL_SECONDS):
            break
        await asyncio.sleep(_LOOK_SECONDS)
    workload.stop()


class _Log(logging.Handler):
    def __init__(self, loop: VirtualLoop) -> None:
        super().__init__()
        self.lines: list[str] = []
        self.errors: list[str] = []
        self._loop = loop

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(line := f"{self._loop.now:10.6f} {record.levelname} {self.format(record)}")
        if record.levelno >= logging.ERROR:
            self.errors.append(line)


@contextlib.contextmanager
def _listening(loop: VirtualLoop) -> Iterator[_Log]:
    log, loggers = _Log(loop), [logging.getLogger(name) for name in _PACKAGES]
    before = [(logger.level, logger.propagate, logger.handlers) for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.INFO)
        logger.propagate, logger.handlers = False, [log]
    try:
        yield log
    finally:
        for logger, (level, propagate, handlers) in zip(loggers, before, strict=True):
            logger.setLevel(level)
            logger.propagate, logger.handlers = propagate, handlers


_SEEDS_PER_ROUND = 1_000  # Bounds what is queued, however long the range.
_YOUNG_OBJECTS = 100_000


@dataclass(frozen=True)
class Result:
    seed: int
    operations: int
    faults: list[str]
    """The kind of each that took effect."""
    failure: Run | None


def sweep(seeds: range, faults: Sequence[str] = (), jobs: int = 1) -> Generator[Result, None, None]:
    """In the order of the seeds. Closing the iterator ends the workers."""
    one = partial(_result, faults=faults)
    if jobs == 1:
        _spare_the_collector()
        yield from map(one, seeds)
        return
    workers = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"), _start_worker)
    try:
        for first in range(0, len(seeds), _SEEDS_PER_ROUND):
            yield from workers.map(one, seeds[first : first + _SEEDS_PER_ROUND])
    finally:
        workers.shutdown(cancel_futures=True)


def _result(seed: int, faults: Sequence[str]) -> Result:
    run = simulate(seed, faults)
    kinds = [fault.kind for fault in run.history.all(Fault) if fault.took_effect]
    return Result(seed, len(run.history.all(Operation)), kinds, None if run.passed else run)


def _start_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent ends its workers.
    threading.Thread(target=_end_with_parent, daemon=True).start()
    _spare_the_collector()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _spare_the_collector() -> None:
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)
