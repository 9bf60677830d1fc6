"""The fault `restore`: the store is lost and a backup is restored, while real agents run real jobs.

Each job writes a line when it starts and one when it ends, so one that is killed or runs twice shows without the
cluster's word for it. The workload's calls are held from the backup to the restore: what they wrote would be lost.
"""

import asyncio
import contextlib
import itertools
import os
import sys
from collections.abc import AsyncIterator
from random import Random
from typing import Any

from chaos.history import Finding
from chaos.lab.logs import LogTail
from chaos.lab.schedule import FaultOutcome
from chaos.lab.target import eventually
from chaos.lab.testbed import Testbed
from coordinator.jobs.service import HOLD_SECONDS
from ringyard import AsyncClient, RingyardError
from ringyard.local.process import Process

_TENANT = "real-jobs"
_HOSTS = "worker-1", "worker-2"
_WAIT_SECONDS = 60.0
_JOB = """
echo started >> "$MARKS"
while [ ! -e "$MARKS.end" ] && kill -0 "$RUNNER"; do sleep 0.2; done
echo ended >> "$MARKS"
"""


class _Skipped(Exception):
    """A step before the loss of the store did not come about."""


class Workers:
    """Agents on this machine, and their jobs."""

    def __init__(self, bed: Testbed, client: AsyncClient) -> None:
        self._bed, self._client = bed, client
        self._urls = ",".join(map(bed.url, bed.members))
        self._marks = bed.folder / "jobs"
        self._agents = [self._agent(name) for name in _HOSTS]
        self._rounds = itertools.count(1)
        self._uids: dict[str, str | None] = {}

    async def start(self) -> None:
        async def registered() -> bool:
            return len([host async for host in self._client.list_hosts()]) == len(_HOSTS)

        self._marks.mkdir()
        self._bed.hidden |= {_TENANT, *_HOSTS}
        rule = {"when": f"request.tenant != '{_TENANT}'", "filter": f"!(host.name in {list(_HOSTS)})"}
        await self._client.put_policy(_TENANT, rule)
        self._bed.start(*self._agents)
        await self._bed.await_start(registered, "the agents to register")

    def stop(self) -> None:
        self._end(*self._uids)
        self._bed.kill(*self._agents)

    async def restore(self, _random: Random) -> FaultOutcome:
        number = next(self._rounds)
        jobs = older, ended, waiter, newer = [f"{job}-{number}" for job in ("older", "ended", "waiter", "newer")]
        backup = str(self._bed.folder / f"ledger-{number}.backup")
        try:
            await self._submit(older, _HOSTS[0])
            await self._submit(ended, _HOSTS[1])
            await self._submit(waiter, _HOSTS[0], after=[ended], wait="forever")
            await self._await_start(older, ended)
            with self._bed.holding_calls():
                if not await self._ringyard("backup", backup):
                    raise _Skipped("the backup failed")
                self._end(ended)
                await self._submit(newer, _HOSTS[1])
                await self._await_start(waiter, newer)
                noticed = await self._lose_store()
                if not await self._ringyard("restore", backup):
                    self._find("lost", f"{backup} could not be restored (see logs/restore.log)")
        except (_Skipped, RingyardError) as error:
            self._end(*jobs)
            return FaultOutcome("the store", False, str(error))
        await asyncio.sleep(HOLD_SECONDS + 2)  # By then the cluster would have started the waiter again.
        self._end(*jobs)
        await asyncio.gather(*map(self._judge, jobs))
        return FaultOutcome("the store", noticed, "since the backup, one job had ended and two had begun")

    async def _lose_store(self) -> bool:
        """Returns whether every agent found the empty cluster."""
        unaware = [LogTail(agent.log_path) for agent in self._agents]

        async def noticed() -> bool:
            unaware[:] = [log for log in unaware if "accept-ledger" not in log.read()]
            return not unaware

        self._bed.lose_store()
        await eventually(self._bed.is_healthy, 2 * _WAIT_SECONDS)
        return await eventually(noticed, _WAIT_SECONDS)

    async def _judge(self, id: str) -> None:
        async def succeeded() -> bool:
            with contextlib.suppress(RingyardError):
                request = await self._client.get_request(id, tenant=_TENANT)
                return (request.state, request.uid) == ("succeeded", self._uids[id])
            return False

        known, marks = await eventually(succeeded, _WAIT_SECONDS), self._read_marks(id)
        if marks.count("started") > 1:
            self._find("doubled", f"the job {id} started {marks.count('started')} times")
        elif marks != ["started", "ended"]:
            self._find("lost", f"the job {id} was killed")
        elif not known:
            self._find("lost", f"the job {id} ran to its end, but the restored ledger does not show it")
        with contextlib.suppress(RingyardError):
            await self._client.release(id, tenant=_TENANT)

    async def _submit(self, id: str, host: str, **fields: Any) -> None:
        run = {"shell": _JOB, "env": {"MARKS": str(self._marks / id), "RUNNER": str(os.getpid())}}
        request = {"id": id, "tenant": _TENANT, "resources": {"cpu": 0.1}, "where": {"host": host}, "run": run}
        self._uids[id] = None
        self._uids[id] = (await self._client.submit(request | fields)).uid

    async def _await_start(self, *ids: str) -> None:
        async def started() -> bool:
            return all(map(self._read_marks, ids))

        if not await eventually(started, _WAIT_SECONDS):
            raise _Skipped(f"the jobs {' and '.join(ids)} did not both start")

    def _end(self, *ids: str) -> None:
        for id in ids:
            (self._marks / f"{id}.end").touch()

    def _read_marks(self, id: str) -> list[str]:
        return file.read_text().split() if (file := self._marks / id).exists() else []

    def _find(self, kind: Any, summary: str) -> None:
        self._bed.recorder.add(Finding(self._bed.recorder.now(), kind, summary))

    def _agent(self, name: str) -> Process:
        flags = [f"--name={name}", f"--data={self._bed.folder / name}", "--work", f"--tenant={_TENANT}"]
        flags += ["--engine=none", "--interval=1s", "--grace=5m", *["--job-user=root"] * (os.getuid() == 0)]
        return self._process(name, "agent", *flags)

    async def _ringyard(self, command: str, file: str) -> bool:
        process = self._process(command, command, file)

        async def ended() -> bool:
            return not process.running

        process.start()
        try:
            return await eventually(ended, 2 * _WAIT_SECONDS) and process.exit_status == 0
        finally:
            process.kill()

    def _process(self, name: str, *words: str) -> Process:
        command = [sys.executable, "-P", "-m", "ringyard", *words, f"--url={self._urls}"]
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RINGYARD_")}
        return Process(name, command, self._bed.folder / "logs" / f"{name}.log", environment)


@contextlib.asynccontextmanager
async def running_workers(bed: Testbed) -> AsyncIterator[Workers]:
    async with AsyncClient(list(map(bed.url, bed.members)), token="") as client:
        workers = Workers(bed, client)
        try:
            await workers.start()
            yield workers
        finally:
            workers.stop()
