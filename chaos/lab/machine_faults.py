"""Faults of the machine under a process: its clock, its speed, its disk, and the history's database.

Each counts as having taken effect only if its symptom is seen.
"""

import asyncio
import contextlib
import resource
import sqlite3
from collections.abc import Iterable, Iterator
from random import Random

from chaos.lab.logs import LogTail
from chaos.lab.schedule import FaultOutcome
from chaos.lab.target import eventually
from chaos.lab.testbed import SESSION_SECONDS, Testbed
from ringyard.local.process import Process

_NOTICE_SECONDS = 15.0
_LOG_ROOM_BYTES = 2**16
_STORE_FAILED = "the embedded store has failed"


async def wrong_clock(bed: Testbed, random: Random) -> FaultOutcome:
    name, error = random.choice(bed.members), random.choice((-1, 1)) * 10 ** random.uniform(1, 5)
    logs = _tails(bed, [name])
    bed.set_clock(name, bed.clock_error + error)
    noticed = await _logged(logs, "off the cluster's time")
    await asyncio.sleep(random.uniform(1, 3))
    bed.set_clock(name, bed.clock_error)
    return FaultOutcome(name, noticed, f"{error:+,.0f} s and back")


async def jump_clocks(bed: Testbed, random: Random) -> FaultOutcome:
    """They end further ahead than they began, since after a lasting step back, work may rightly end late."""
    jumps, followed = (-(10 ** random.uniform(1, 5)), 10 ** random.uniform(1, 5)), True
    for jump in jumps:
        logs = _tails(bed, bed.members)
        for name in bed.members:
            bed.set_clock(name, bed.clock_error + jump)
        followed &= await _logged(logs, "the cluster's time moves")
        await asyncio.sleep(random.uniform(1, 3))
    bed.clock_error += jumps[-1]
    return FaultOutcome("all replicas", followed, " and then ".join(f"{jump:+,.0f} s" for jump in jumps))


async def slow_replica(bed: Testbed, random: Random) -> FaultOutcome:
    """It is stopped for too short a time, each time, for its session or its peers to give up on it."""
    name, loop = random.choice(bed.members), asyncio.get_running_loop()
    process, epoch, end = bed.replica(name), bed.ownership.epoch, loop.time() + random.uniform(3, 6)

    async def answer_seconds() -> float:
        began = loop.time()
        await bed.probe(name, "/healthz")
        return loop.time() - began

    answers = []
    async with asyncio.TaskGroup() as group:
        while loop.time() < end:
            process.pause()
            answers.append(group.create_task(answer_seconds()))
            await asyncio.sleep(random.uniform(0.1, 0.25) * SESSION_SECONDS)
            process.resume()
            await asyncio.sleep(random.uniform(0.04, 0.1))
    if bed.ownership.epoch != epoch:
        return FaultOutcome(name, False, "the ring changed")
    slowest = max(answer.result() for answer in answers)
    return FaultOutcome(name, slowest > 0.1 * SESSION_SECONDS, f"it stayed, and took up to {slowest:.1f} s to answer")


async def zookeeper_disk(bed: Testbed, random: Random) -> FaultOutcome:
    """A node that cannot write stops serving, or exits. As an operator would, this frees the space and restarts it."""
    nodes = random.choice((bed.zookeeper, [random.choice(bed.zookeeper)]))

    async def failed() -> bool:
        return not any([await asyncio.to_thread(node.mode) for node in nodes])

    with contextlib.ExitStack() as stack:
        for node in nodes:
            bed.expect_exit(node)
            stack.enter_context(_file_size_limit(node, 0))
        stopped = await eventually(failed, _NOTICE_SECONDS)
        await asyncio.sleep(random.uniform(0.5, 2) * SESSION_SECONDS)
        bed.kill(*nodes)
    bed.start(*nodes)
    return FaultOutcome("ZooKeeper", stopped, f"{len(nodes)} of {len(bed.zookeeper)} nodes")


async def embedded_disk(bed: Testbed, random: Random) -> FaultOutcome:
    (name,) = bed.members
    process = bed.replica(name)

    async def says_why() -> bool:
        reply = await bed.probe(name, "/readyz")
        return reply is not None and _STORE_FAILED in str(reply[1])

    with bed.expecting_error(_STORE_FAILED):
        with _file_size_limit(process, process.log_path.stat().st_size + _LOG_ROOM_BYTES):
            failed = await eventually(says_why, _NOTICE_SECONDS)
            await asyncio.sleep(random.uniform(1, 5))
        await eventually(bed.is_healthy, _NOTICE_SECONDS)
    return FaultOutcome(name, failed, "it answered 503, with the cause" if failed else "")


async def history_outage(bed: Testbed, random: Random) -> FaultOutcome:
    """The database is locked, so each write hangs and then fails."""
    logs = _tails(bed, bed.members)
    with contextlib.closing(sqlite3.connect(bed.history_file, _NOTICE_SECONDS, check_same_thread=False)) as database:
        try:
            await asyncio.to_thread(database.execute, "BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            return FaultOutcome("history", False, str(error))
        failed = await _logged(logs, "cannot write the history's database")
        await asyncio.sleep(random.uniform(0, 2))
    return FaultOutcome("history", failed, "the coordinator could not write it" if failed else "")


def _tails(bed: Testbed, names: Iterable[str]) -> list[LogTail]:
    return [LogTail(bed.replica(name).log_path) for name in names]


async def _logged(logs: list[LogTail], phrase: str) -> bool:
    async def found() -> bool:
        return any(phrase in log.read() for log in logs)

    return await eventually(found, _NOTICE_SECONDS)


@contextlib.contextmanager
def _file_size_limit(process: Process, size: int) -> Iterator[None]:
    """A full disk for one process: it can write no file beyond this offset. The machine's disk is not filled."""
    before = resource.prlimit(process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        if process.running:
            resource.prlimit(process.pid, resource.RLIMIT_FSIZE, before)
