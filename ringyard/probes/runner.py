"""The probe runner on the leader, with each probe's readings and status."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

import aiohttp
from msgspec import Struct, structs

from coordinator.policy.readings import Readings
from coordinator.replica import Replica
from ring.errors import Fault, RingMoved
from ring.link import Method
from ringyard.probes.asking import ask
from ringyard.probes.schema import KIND, Probe
from ringyard.probes.transport import Answer, ProbeFailed, Secrets
from ringyard.server.leader_tasks import LeaderTask, LeaderTasks

_HOSTS_IN_REPORT = 1_000

Slot = tuple[str | None, str]
"""A host, or None for the site; and a reading's name."""


class Feed:
    """The readings that one probe has published, so that they can be withdrawn."""

    def __init__(self, readings: Readings) -> None:
        self._readings = readings
        self._out: dict[Slot, None] = {}
        """All that may stand. A slot is noted before it is reported, and dropped once it is withdrawn."""
        self._swept = False
        """Whether the hosts are clear of what an earlier coordinator reported."""

    async def report(self, probe: Probe, answer: Answer) -> int:
        """Withdraws all that is not in this answer. Returns how many hosts of an answer by host exist."""
        hosts: Iterable[str | None] = answer if isinstance(answer, dict) else [probe.host]
        slots = dict.fromkeys((host, probe.reading) for host in hosts)
        await self._take_back([slot for slot in self._out if slot not in slots], probe.ttl)
        self._out |= slots
        if isinstance(answer, dict):
            values = {host: {probe.reading: value} for host, value in answer.items()}
            return len(values) - await self._report_hosts(values, probe.ttl)
        await self._readings.report(probe.host, {probe.reading: answer}, probe.ttl)
        return 1

    async def withdraw(self, probe: Probe, everywhere: bool = True) -> None:
        """`everywhere` says that no other probe feeds this reading, so all of it is this one's."""
        if not probe.per_host:
            self._out[probe.host, probe.reading] = None  # An earlier coordinator may have reported it.
        await self._take_back(list(self._out), probe.ttl)
        if probe.per_host and everywhere and not self._swept:
            await self._readings.withdraw_everywhere(probe.reading)
            self._swept = True

    async def _take_back(self, slots: list[Slot], ttl: float) -> None:
        by_host: dict[str, dict[str, float | None]] = {}
        for host, reading in slots:
            if host is None:
                await self._readings.report(None, {reading: None}, ttl)
            else:
                by_host.setdefault(host, {})[reading] = None
        await self._report_hosts(by_host, ttl)
        for slot in slots:
            del self._out[slot]

    async def _report_hosts(self, values: Mapping[str, Mapping[str, float | None]], ttl: float) -> int:
        """Returns how many of them do not exist."""
        hosts, unknown = list(values), 0
        for start in range(0, len(hosts), _HOSTS_IN_REPORT):
            some = {host: values[host] for host in hosts[start : start + _HOSTS_IN_REPORT]}
            unknown += len(await self._readings.report_many(some, ttl))
        return unknown


class LastRun(Struct, frozen=True, omit_defaults=True):
    state: str
    """`ok` or `failed`; `starting` before the first run has ended; `unknown` while no coordinator answers."""
    at: float | None = None
    seconds: float | None = None
    value: float | None = None
    hosts: int | None = None
    skipped: int | None = None
    """Hosts in the answer that the cluster lacks."""
    error: str | None = None


class ProbeNames(Struct, frozen=True):
    names: list[str]


class Statuses(Struct, frozen=True):
    by_name: dict[str, LastRun]


STATUSES = Method("probe_statuses", ProbeNames, Statuses)


log = logging.getLogger(__name__)


class ProbeRunner:
    """Runs every probe at its interval while this replica leads, and turns the answers into readings."""

    def __init__(
        self, replica: Replica, leader_tasks: LeaderTasks, session: aiohttp.ClientSession, secrets: Secrets
    ) -> None:
        self._replica, self._leader_tasks, self._session, self._secrets = replica, leader_tasks, session, secrets
        self._last: dict[str, tuple[Probe, LastRun]] = {}
        self._feeds: dict[str, Feed] = {}
        """A feed outlasts an edit, so that a gate does not close between the old probe and the new."""
        self.leader_task = LeaderTask("probes", lambda config: config.of(KIND, Probe), self._keep_asking)
        replica.context.link.serve(STATUSES, self._statuses)

    async def _statuses(self, question: ProbeNames) -> Statuses:
        if not self._replica.context.coordinates:
            raise RingMoved(f"replica {self._replica.context.name} is not the coordinator")
        await self._leader_tasks.refresh()
        probes, last = self._probes(), self._last
        return Statuses(
            {
                name: last[name][1] if name in last and last[name][0] == probes.get(name) else LastRun("starting")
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

    async def _run_once(self, name: str, probe: Probe, feed: Feed) -> LastRun:
        world = self._replica.context.world
        started, answer, error = world.now(), None, None
        try:
            answer = await ask(probe, self._session, self._secrets)
        except ProbeFailed as failure:
            error = str(failure)
        status = LastRun("failed", world.wall_time(), round(world.now() - started, 6), error=error)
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

    def _note(self, name: str, probe: Probe, status: LastRun) -> None:
        was = self._last[name][1].state if name in self._last else "ok"
        self._last[name] = probe, status
        if status.state != was:
            log.warning("probe %s %s", name, f"fails: {status.error!a}" if status.error else "works again")
