"""Run every probe at its pace while this replica is the coordinator, and turn the answers into readings."""

import asyncio
import logging
from collections.abc import Mapping

import aiohttp
from msgspec import structs

from coordinator.replica import Replica
from ring.errors import Fault, RingMoved
from ringyard.probes.answers import ProbeFailed
from ringyard.probes.asking import ask
from ringyard.probes.feeds import Feed
from ringyard.probes.schema import KIND, Probe
from ringyard.probes.secrets import Secrets
from ringyard.probes.status import STATUSES, Names, Status, Statuses
from ringyard.server.duties import Duties, Duty

log = logging.getLogger(__name__)


class ProbeRunner:
    def __init__(self, replica: Replica, duties: Duties, session: aiohttp.ClientSession, secrets: Secrets) -> None:
        self._replica, self._duties, self._session, self._secrets = replica, duties, session, secrets
        self._last: dict[str, tuple[Probe, Status]] = {}
        self._feeds: dict[str, Feed] = {}
        """A feed outlasts an edit, so that a gate does not close between the old probe and the new."""
        self.duty = Duty("probes", lambda config: config.of(KIND, Probe), self._keep_asking)
        replica.context.link.serve(STATUSES, self._statuses)

    async def _statuses(self, question: Names) -> Statuses:
        if not self._replica.context.coordinates:
            raise RingMoved(f"replica {self._replica.context.name} is not the coordinator")
        await self._duties.refresh()
        probes, last = self._probes(), self._last
        return Statuses(
            {
                name: last[name][1] if name in last and last[name][0] == probes.get(name) else Status("starting")
                for name in question.names
            }
        )

    def _probes(self) -> Mapping[str, Probe]:
        return self._replica.context.shard.slice.config.of(KIND, Probe)

    async def _keep_asking(self, name: str, probe: Probe) -> None:
        context = self._replica.context
        feed = self._feeds.setdefault(name, Feed(self._replica.chain.readings))
        try:
            while True:
                started = context.world.now()
                self._note(name, probe, await self._run_once(name, probe, feed))
                await asyncio.sleep(max(0.0, started + probe.every - context.world.now()))
        finally:
            self._last.pop(name, None)
            if not context.coordinates:  # The successor carries the readings on.
                del self._feeds[name]
            elif name not in self._probes():
                del self._feeds[name]
                if not self._is_shared(name, probe):  # As after a renaming.
                    context.tasks.start(feed.withdraw(probe))

    async def _run_once(self, name: str, probe: Probe, feed: Feed) -> Status:
        world = self._replica.context.world
        started, answer, error = world.now(), None, None
        try:
            answer = await ask(probe, self._session, self._secrets)
        except ProbeFailed as failure:
            error = str(failure)
        status = Status("failed", world.wall_time(), round(world.now() - started, 6), error=error)
        try:
            if answer is None:
                await feed.withdraw(probe, everywhere=not self._is_shared(name, probe))
                return status
            stored = await feed.report(probe, answer)
        except Fault as fault:
            return structs.replace(status, error=error or f"the reading was not stored: {fault.detail}")
        if isinstance(answer, dict):
            return structs.replace(status, state="ok", hosts=stored, skipped=len(answer) - stored)
        return structs.replace(status, state="ok", value=answer)

    def _is_shared(self, name: str, probe: Probe) -> bool:
        """Whether another probe may feed the same reading of the same host, or of the site."""
        return any(
            other.reading == probe.reading
            and (other.per_host or other.host if probe.per_host else not other.per_host and other.host == probe.host)
            for other_name, other in self._probes().items()
            if other_name != name
        )

    def _note(self, name: str, probe: Probe, status: Status) -> None:
        was = self._last[name][1].state if name in self._last else "ok"
        self._last[name] = probe, status
        if status.state != was:
            log.warning("probe %s %s", name, f"fails: {status.error!a}" if status.error else "works again")
