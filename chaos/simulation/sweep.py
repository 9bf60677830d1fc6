"""Many seeds, in this process or in several."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial

from chaos.history import Fault, Operation
from chaos.simulation.run import Run, simulate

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
