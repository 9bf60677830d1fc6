"""Readings of hosts and of the site: where each is kept, and how it is reported and read."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from msgspec import Struct

from coordinator.calls import Done
from coordinator.context import Context
from coordinator.policy.in_force import InForce
from ring.errors import Fault, RingMoved
from ring.hashring import Ring
from ring.link import Method
from ring.tasks import gather_all
from scheduler.model.errors import NotFound, TooLarge
from scheduler.model.hosts import Host
from scheduler.policy import documents
from scheduler.policy.gates import GateMemory, Gates
from scheduler.policy.readings import AgedReading, HostReadings, ReadingSet, Value, Values, check_values

_HOSTS_PER_CALL = 250


class HostReport(Struct, frozen=True, array_like=True):
    epoch: int
    values: dict[str, Values]
    seconds: float


class HostNames(Struct, frozen=True, array_like=True):
    names: list[str]
    epoch: int = 0


class FoundReadings(Struct, frozen=True):
    values: dict[str, dict[str, Value]]


class Handover(Struct, frozen=True):
    sheets: list[tuple[tuple[str, int], dict[str, AgedReading]]]


REPORT_HOSTS = Method("readings_report", HostReport, HostNames, unhurried=True)
READ = Method("readings_read", HostNames, FoundReadings)
WITHDRAW = Method("readings_withdraw", HostNames, Done)
HAND_OVER = Method("readings_hand_over", Handover, Done)


class OwnedReadings:
    """The readings of this replica's hosts, in memory. They are handed over when a host changes owner."""

    def __init__(self, context: Context) -> None:
        self.store = HostReadings()
        self.changes = 0
        """Rises whenever this replica takes in some."""
        self._context = context
        self._epoch = 0
        context.shard.slice.on_ring.append(self._follow_ring)
        context.link.serve(REPORT_HOSTS, self._take)
        context.link.serve(READ, self._read)
        context.link.serve(WITHDRAW, self._withdraw)
        context.link.serve(HAND_OVER, self._take_over)

    async def report_one(self, host: str, values: Values, seconds: float) -> bool:
        """Whether the host exists."""
        call = self._context.link.call
        unknown = await self._context.persist(
            lambda ring: call(ring.owner(host), REPORT_HOSTS, HostReport(ring.epoch, {host: values}, seconds))
        )
        return not unknown.names

    async def report(self, values: Mapping[str, Values], seconds: float) -> list[str]:
        """Returns the hosts that do not exist."""

        async def send(ring: Ring) -> list[str]:
            calls = [
                self._context.link.call(
                    owner, REPORT_HOSTS, HostReport(ring.epoch, {n: values[n] for n in names}, seconds)
                )
                for owner, names in _in_parts(ring, list(values))
            ]
            return [name for answer in await gather_all(calls) for name in answer.names]

        return await self._context.persist(send)

    async def read(self, hosts: Sequence[str]) -> dict[str, dict[str, Value]]:
        async def ask(ring: Ring) -> list[FoundReadings]:
            call = self._context.link.call
            return await gather_all(
                call(owner, READ, HostNames(names, ring.epoch)) for owner, names in _in_parts(ring, hosts)
            )

        return {host: values for found in await self._context.persist(ask) for host, values in found.values.items()}

    async def withdraw(self, name: str) -> None:
        async def send(ring: Ring) -> None:
            await gather_all(self._context.link.call(peer, WITHDRAW, HostNames([name])) for peer in ring.members)

        await self._context.persist(send)

    def _follow_ring(self, ring: Ring) -> None:
        context, missed_one, self._epoch = self._context, ring.epoch > self._epoch + 1, ring.epoch
        for host in list(self.store.sheets) if missed_one else ():  # Another owner may have had later reports.
            self.store.take(host)
            self.changes += 1
        keys = {host[0]: host for host in self.store.sheets if ring.owner(host[0]) != context.name}
        now = context.world.now()
        for owner, names in _in_parts(ring, list(keys)):
            handover = Handover([(keys[name], self.store.take(keys[name]).aged(now)) for name in names])
            context.tasks.start(self._hand_over(owner, handover))

    async def _hand_over(self, owner: str, handover: Handover) -> None:
        async def send(ring: Ring) -> None:
            if owner in ring.members:
                await self._context.link.call(owner, HAND_OVER, handover)

        with contextlib.suppress(Fault):  # The hosts will report again.
            await self._context.persist(send)

    async def _take_over(self, handover: Handover) -> Done:
        if not self._context.shard.ready:  # It may yet forget what it has.
            raise RingMoved(f"replica {self._context.name} is loading its hosts")
        now = self._context.world.now()
        for host, readings in handover.sheets:
            for name, reading in readings.items():
                if name not in self.store.of(host):  # What was reported here is newer.
                    with contextlib.suppress(TooLarge):
                        self.store.merge(host, {name: reading.value}, now + reading.seconds_left)
        self.changes += 1
        return Done()

    def _take(self, report: HostReport) -> asyncio.Future[HostNames]:
        hosts, now = self._hosts(report.epoch), self._context.world.now()
        self.store.expire(now)
        self.changes += 1
        for name, values in report.values.items():
            if host := hosts.get(name):
                self.store.merge((name, host.record.key), values, now + report.seconds)
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(HostNames([name for name in report.values if name not in hosts]))
        return answer

    async def _read(self, question: HostNames) -> FoundReadings:
        hosts = self._hosts(question.epoch)
        self.store.expire(self._context.world.now())
        known = (name for name in question.names if name in hosts)
        return FoundReadings({name: dict(self.store.of((name, hosts[name].record.key))) for name in known})

    async def _withdraw(self, readings: HostNames) -> Done:
        for host, sheet in self.store.sheets.items():
            if gone := [name for name in readings.names if name in sheet.values]:
                self.store.merge(host, dict.fromkeys(gone), sheet.due)
        self.changes += 1
        return Done()

    def _hosts(self, epoch: int) -> Mapping[str, Host]:
        shard = self._context.shard
        if not shard.ready or self._context.membership.ring.epoch != epoch:
            raise RingMoved(f"replica {self._context.name} is not ready under ring {epoch}")
        return shard.slice.table.hosts


def _in_parts(ring: Ring, hosts: Sequence[str]) -> list[tuple[str, list[str]]]:
    return [
        (owner, names[first : first + _HOSTS_PER_CALL])
        for owner, names in ring.by_owner(hosts).items()
        for first in range(0, len(names), _HOSTS_PER_CALL)
    ]


class SiteReport(Struct, frozen=True):
    epoch: int
    values: Values
    seconds: float
    config: int = 0
    """The coordinator's count of changes. A damped gate must see the readings from before the report, too."""


class SiteEpoch(Struct, frozen=True):
    epoch: int


class SiteCopy(Struct, frozen=True):
    readings: dict[str, AgedReading]
    gates: dict[str, GateMemory]


REPORT_SITE = Method("site_report", SiteReport, Done)
MERGE = Method("site_merge", SiteReport, Done)
COPY = Method("site_copy", SiteEpoch, SiteCopy)


class Site:
    """The site's readings, in every replica's memory. Reports pass through the leader, so all see one order."""

    def __init__(self, context: Context, in_force: InForce) -> None:
        self.gates = Gates()
        self.changes = 0
        self._context = context
        self._in_force = in_force
        self._sheet = ReadingSet()
        self._seat: object = None
        """Under which it has heard every report."""
        self._last_seat: object = None
        self._last_epoch = -1
        self._in_order = asyncio.Lock()
        context.link.serve(REPORT_SITE, self._spread)
        context.link.serve(MERGE, self._merge)
        context.link.serve(COPY, self._copy)

    @property
    def complete(self) -> bool:
        return self._seat == self._context.membership.seat

    def values(self) -> Mapping[str, Value]:
        self.changes += self._sheet.expire(self._context.world.now())
        return self._sheet.values

    def version(self) -> int:
        """Rises whenever a reading changes or runs out."""
        self.values()
        return self.changes

    def observe(self) -> None:
        """Let the gates see the readings, the time and the policies as they are."""
        world = self._context.world
        self.gates.observe(self._in_force.rulebook, self.values(), world.wall_time(), world.now())

    def follow_ring(self) -> None:
        """A ring without this replica may have taken later reports, and none of its members need be left to tell."""
        membership = self._context.membership
        if not membership.joined:
            return
        if membership.seat != self._last_seat and membership.ring.epoch > self._last_epoch + 1 and self._sheet.values:
            self._sheet = ReadingSet()
            self.changes += 1
        self._last_seat, self._last_epoch = membership.seat, membership.ring.epoch

    async def report(self, values: Values, seconds: float) -> None:
        await self._context.persist(
            lambda ring: self._context.link.call(ring.coordinator, REPORT_SITE, SiteReport(ring.epoch, values, seconds))
        )

    async def catch_up(self, ring: Ring) -> None:
        """After joining, get what was reported before."""
        if self.complete:
            return
        async with self._in_order:
            context, seat = self._context, self._context.membership.seat
            if not self.complete and ring.coordinator != context.name:
                await context.shard.barrier()
                copy = await context.link.call(ring.coordinator, COPY, SiteEpoch(ring.epoch))
                self._sheet, now = ReadingSet(), context.world.now()
                for name, reading in copy.readings.items():
                    self._sheet.merge({name: reading.value}, now + reading.seconds_left)
                self.gates.adopt(self._in_force.rulebook, copy.gates, now)
                self.changes += 1
            self._seat = seat

    async def _spread(self, report: SiteReport) -> Done:
        await self._context.shard.barrier()
        ring = self._context.ring_at(report.epoch)
        self.values()
        self._sheet.check_room(report.values, documents.SITE_READINGS, "the site")
        stamped = SiteReport(report.epoch, report.values, report.seconds, self._in_force.config)
        _, silence = await self._context.ask_all(ring.members, MERGE, stamped)
        if silence:
            raise silence
        self._context.ring_at(report.epoch)  # A replica that has joined meanwhile may have made its copy too early.
        return Done()

    async def _merge(self, report: SiteReport) -> Done:
        deadline = self._context.world.now() + report.seconds
        async with self._in_order:
            if report.config > self._in_force.config:
                await self._context.shard.barrier()
            self.observe()
            self._sheet.merge(report.values, deadline)
            self.changes += 1
            self.observe()
        return Done()

    async def _copy(self, question: SiteEpoch) -> SiteCopy:
        self._context.ring_at(question.epoch)
        async with self._in_order:  # A report that the asker has already heard may still be waiting here.
            self.observe()
            now = self._context.world.now()
            return SiteCopy(self._sheet.aged(now), self.gates.memories(now))


class Readings:
    """The entry point for reporting and reading them, on any replica."""

    def __init__(self, context: Context, hosts: OwnedReadings, site: Site) -> None:
        self._context = context
        self._hosts = hosts
        self._site = site

    async def report(self, host: str | None, values: Mapping[str, object], ttl_seconds: float) -> None:
        """Merge readings of a host, or of the site. A value of None withdraws one."""
        if host is None:
            await self._site.report(check_values(values), ttl_seconds)
        elif not await self._hosts.report_one(host, check_values(values), ttl_seconds):
            raise NotFound(f"there is no host {host}")

    async def report_many(self, values: Mapping[str, Mapping[str, object]], ttl_seconds: float) -> list[str]:
        """By host. Returns the hosts that do not exist."""
        return await self._hosts.report({host: check_values(each) for host, each in values.items()}, ttl_seconds)

    async def withdraw_everywhere(self, name: str) -> None:
        """Take one reading from every host."""
        await self._hosts.withdraw(name)

    async def of_hosts(self, hosts: Sequence[str]) -> dict[str, dict[str, Value]]:
        """Hosts that do not exist are left out."""
        return await self._hosts.read(hosts)

    async def of_site(self) -> dict[str, Value]:
        await self._context.persist(self._site.catch_up)
        return dict(self._site.values())
