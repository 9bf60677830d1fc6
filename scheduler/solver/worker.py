"""Runners: `WorkerPool` solves in worker processes, and `InlineRunner` in the caller's.

A worker answers one problem at a time. One that is not known to be idle is killed, never reused.
"""

import asyncio
import logging
import os
import pickle
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ring.fairness import CEILING_FACTOR, FairSlots
from scheduler.solver import stages
from scheduler.solver.problem import Clock, OutOfTime, Problem, Verdict
from scheduler.solver.worker_main import LENGTH, framed

log = logging.getLogger(__name__)

_MOST_WORKERS = 4
_START_SECONDS = 20.0
_IDLE_SECONDS = 60.0
_GRACE_SECONDS = 1.0
_PATIENCE_SECONDS = 0.05  # Most solves end sooner than another worker could start.
_TURN_SECONDS = 0.25
_TRIES = 2
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_FAILURES = (OSError, EOFError, pickle.UnpicklingError)


@dataclass
class _Deadline:
    at: float
    postponed: float = 0.0

    def postpone(self, seconds: float) -> None:
        seconds = min(seconds, _START_SECONDS - self.postponed)
        self.at += seconds
        self.postponed += seconds


class InlineRunner:
    """A runner that solves in the caller's process, and blocks its event loop. For simulations and tests."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self._clock = clock

    def warm(self) -> None:
        pass

    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        return stages.solve(problem, seconds, self._clock)

    async def close(self) -> None:
        pass


class WorkerPool:
    """Workers, started as they are needed: `most` for a tenant alone, and more for those that come while it has them.

    The last free worker is lent only for short turns, so hard sets cannot keep an easy one waiting.
    """

    def __init__(self, most: int = _MOST_WORKERS) -> None:
        self._most = CEILING_FACTOR * most
        self._workers: set[_Worker] = set()
        self._idle: list[_Worker] = []
        self._starting = 0
        self._failed_starts = 0
        self._waiting = 0
        self._solves = FairSlots(most)
        self._long_solves = FairSlots(max(most - 1, 1))
        self._changed = asyncio.Event()
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    @property
    def pids(self) -> list[int]:
        """The workers that have started."""
        return sorted(worker.process.pid for worker in self._workers)

    def warm(self) -> None:
        """Start a worker in the background, unless there is one."""
        if not self._workers and not self._starting:
            self._grow()

    async def solve(self, problem: Problem, seconds: float, tenant: str) -> Verdict:
        """Waiting for a busy worker counts against the budget, and waiting for one to start does not."""
        deadline = _Deadline(asyncio.get_running_loop().time() + seconds)
        if not self._long_solves.is_free_for(tenant):
            verdict = await self._in_turn(problem, tenant, deadline, _TURN_SECONDS)
            if not isinstance(verdict, OutOfTime):
                return verdict
        with self._long_solves.claim(tenant) as granted:
            if not await self._wait(granted, deadline):
                return OutOfTime()
            return await self._in_turn(problem, tenant, deadline, seconds)

    async def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._starting = 0
        self._changed.set()

    async def _wait(self, granted: asyncio.Future[None], deadline: _Deadline) -> bool:
        loop = asyncio.get_running_loop()
        while not (granted.done() or self._closed) and (since := loop.time()) < deadline.at:
            starting = self._starting
            await asyncio.wait([granted], timeout=min(_TURN_SECONDS, deadline.at - since))
            if starting:
                deadline.postpone(loop.time() - since)
        return granted.done()

    async def _in_turn(self, problem: Problem, tenant: str, deadline: _Deadline, most_seconds: float) -> Verdict:
        with self._solves.claim(tenant) as granted:
            if not await self._wait(granted, deadline):
                return OutOfTime()
            return await self._attempt(problem, deadline, most_seconds)

    async def _attempt(self, problem: Problem, deadline: _Deadline, most_seconds: float) -> Verdict:
        loop = asyncio.get_running_loop()
        for _ in range(_TRIES):
            worker = await self._borrow(deadline)
            if worker is None:
                break
            seconds, answered = min(deadline.at - loop.time(), most_seconds), False
            try:
                async with asyncio.timeout(seconds + _GRACE_SECONDS):
                    verdict = await worker.ask(problem, seconds)
                answered = True
                return verdict
            except TimeoutError:
                log.warning("solver worker %d overran its budget, and is replaced", worker.process.pid)
            except _FAILURES:
                log.warning("solver worker %d died, and is replaced", worker.process.pid)
            finally:
                if not answered:
                    self._discard(worker)
                    self.warm()
                elif worker in self._workers:
                    self._idle.append(worker)
                    self._changed.set()
        return OutOfTime()

    async def _borrow(self, deadline: _Deadline) -> "_Worker | None":
        loop = asyncio.get_running_loop()
        self._waiting += 1
        self.warm()
        failed_starts = self._failed_starts
        try:
            while not self._closed and loop.time() < deadline.at and self._failed_starts < failed_starts + _TRIES:
                if self._idle:
                    return self._idle.pop()
                since, starting = loop.time(), self._starting
                try:
                    async with asyncio.timeout(_PATIENCE_SECONDS):
                        self._changed.clear()
                        await self._changed.wait()
                except TimeoutError:
                    if self._starting < self._waiting:
                        self._grow()
                if starting:
                    deadline.postpone(loop.time() - since)
            return None
        finally:
            self._waiting -= 1

    def _grow(self) -> None:
        if not self._closed and len(self._workers) + self._starting < self._most:
            self._starting += 1
            task = asyncio.get_running_loop().create_task(self._keep())
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _keep(self) -> None:
        """One worker's whole life."""
        worker = None
        try:
            try:
                async with asyncio.timeout(_START_SECONDS):
                    worker = await _Worker.start()
                    await worker.receive()
            finally:
                self._starting -= 1
                self._changed.set()
            self._workers.add(worker)
            self._idle.append(worker)
            await self._until_needless(worker)
        except _FAILURES as error:
            self._failed_starts += 1
            log.error("a solver worker did not start: %r", error)
        finally:
            if worker:
                self._discard(worker)
                await worker.process.wait()

    async def _until_needless(self, worker: "_Worker") -> None:
        """Until it has died, or has idled for long beside another."""
        while True:
            answers = worker.answers
            with suppress(TimeoutError):
                await asyncio.wait_for(worker.process.wait(), _IDLE_SECONDS)
                return
            if worker.answers == answers and worker in self._idle and len(self._idle) > 1:
                return

    def _discard(self, worker: "_Worker") -> None:
        self._workers.discard(worker)
        if worker in self._idle:
            self._idle.remove(worker)
        if worker.process.returncode is None:
            with suppress(ProcessLookupError):
                worker.process.kill()


class _Worker:
    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self.process = process
        self.answers = 0

    @classmethod
    async def start(cls) -> "_Worker":
        # It must run this very code, however the replica found it, and nothing from the working folder.
        paths = filter(None, (str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")))
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "scheduler.solver.worker_main", str(os.getpid())),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**os.environ, **_ONE_THREAD, "PYTHONPATH": os.pathsep.join(paths)},
        )
        return cls(process)

    async def ask(self, problem: Problem, seconds: float) -> Verdict:
        assert self.process.stdin
        if self.process.stdin.is_closing():
            raise BrokenPipeError
        self.process.stdin.write(framed((problem, time.monotonic() + seconds)))
        verdict: Verdict = pickle.loads(await self.receive())
        self.answers += 1
        return verdict

    async def receive(self) -> bytes:
        assert self.process.stdout
        (length,) = LENGTH.unpack(await self.process.stdout.readexactly(LENGTH.size))
        return await self.process.stdout.readexactly(length)
