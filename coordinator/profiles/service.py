"""The profile service: it stores learned profiles, sizes requests, and shrinks bookings as phases end."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.leader.timers import Due, TimerRule
from coordinator.profiles.learning import PROFILE_KIND, Learned, NamedProfile, TaskRun, sized, with_run
from coordinator.routing.edits import ConfigEdits
from coordinator.routing.reads import Page, read_page
from ring import codec
from ring.clock import Clock
from ring.errors import Unreachable
from ring.hashring import Ring
from ring.link import Method
from ring.store import Delete, Op, put_or_create
from scheduler.model.errors import Conflicted, Invalid, NotFound, PolicyFailed, TooLarge
from scheduler.model.phases import next_step_seconds, stepped_record
from scheduler.model.records import BUCKETS, PROFILES, Claim, Entry, bucket_path, live_request, profile_path
from scheduler.model.requests import PLACED, RequestRecord, RequestSpec, request_key
from scheduler.shard import decisions

IN_TENANT = 1_000
IN_CLUSTER = 10_000

_BUCKETS_PER_READ = 16  # Their names fit one reply, even if all are as long as can be.


class ProfileChange(Struct, frozen=True):
    epoch: int
    tenant: str
    name: str
    run: TaskRun | None
    """None forgets the profile."""


CHANGE = Method("change_learned", ProfileChange, Learned)


class ProfileStore:
    """Learned profiles in the store. The leader makes every write, one at a time.

    Thousands of runs of one task may end together, and writers on several replicas would abort each other's
    transactions.
    """

    def __init__(self, context: Context) -> None:
        self._context = context
        self._writing = asyncio.Lock()
        context.link.serve(CHANGE, self._apply)

    async def report(self, tenant: str, name: str, run: TaskRun) -> Learned:
        return await self._context.persist(partial(self._send, tenant, name, run))

    async def forget(self, tenant: str, name: str) -> None:
        await self._context.at_most_once(partial(self._send, tenant, name, None))

    async def get(self, tenant: str, name: str) -> Learned:
        if found := await self.find(tenant, [name]):
            return found[name]
        raise _not_found(tenant, name)

    async def find(self, tenant: str, names: Sequence[str]) -> dict[str, Learned]:
        async def read(_ring: Ring) -> dict[str, Learned]:
            await self._context.shard.barrier()
            found = await self._load([request_key(tenant, name) for name in names])
            for name in names:
                self._context.shard.slice.aside.check(profile_path(request_key(tenant, name)))
            return {each.name: each for each in found if each}

        return await self._context.persist(read)

    async def page(self, cursor: str | None, limit: int, tenant: str | None) -> Page[Learned]:
        async def read(_ring: Ring) -> Page[Learned]:
            await self._context.shard.barrier()
            prefix = request_key(tenant, "") if tenant else ""
            return await read_page(self._context.store, PROFILES, cursor, limit, self._load, prefix=prefix)

        return await self._context.persist(read)

    async def _load(self, keys: Sequence[str]) -> list[Learned | None]:
        nodes = await asyncio.gather(*(self._context.reader.read(profile_path(key)) for key in keys))
        aside = self._context.shard.slice.aside
        return [aside.decode(profile_path(key), node, Learned) for key, node in zip(keys, nodes, strict=True)]

    async def _send(self, tenant: str, name: str, run: TaskRun | None, ring: Ring) -> Learned:
        return await self._context.link.call(ring.coordinator, CHANGE, ProfileChange(ring.epoch, tenant, name, run))

    async def _apply(self, change: ProfileChange) -> Learned:
        shard, key = self._context.shard, request_key(change.tenant, change.name)
        path = profile_path(key)
        await shard.submit(lambda _draft: None, change.epoch)  # A refusal, or a repeat, needs its fence too.
        async with self._writing:
            claim, node = Claim(shard.slice.rules.sweep), await self._context.reader.read(path)
            new = old = shard.slice.aside.decode(path, node, Learned) or Learned(change.tenant, change.name)
            if change.run:  # An unreadable one can only be forgotten.
                shard.slice.aside.check(path)
            op: Op
            if change.run is None:
                if node is None:
                    raise _not_found(change.tenant, change.name)
                op = Delete(path, node.version)
            elif (new := with_run(old, change.run)) is old:
                return old
            else:
                if node is None:
                    await self._require_room(change.tenant)
                op = put_or_create(path, codec.encode(new), node.version if node else None)
            try:
                write = partial(decisions.write, ops=[op], entry=Entry(profiles=[key]), claim=claim)
                await shard.submit(write, change.epoch)
            except Conflicted as error:
                raise Unreachable(error.detail) from error
            return new

    async def _require_room(self, tenant: str) -> None:
        keys: list[str] = []
        for first in range(0, BUCKETS, _BUCKETS_PER_READ):
            folders = [bucket_path(PROFILES, bucket) for bucket in range(first, first + _BUCKETS_PER_READ)]
            keys += [key for listing in await self._context.store.children(folders) for key in listing]
        own = sum(key.startswith(request_key(tenant, "")) for key in keys)
        for holder, count, limit in ((f"tenant {tenant}", own, IN_TENANT), ("the cluster", len(keys), IN_CLUSTER)):
            if count >= limit:
                raise TooLarge(f"{holder} has {limit} learned profiles, which is the limit; forget some first")


def _not_found(tenant: str, name: str) -> NotFound:
    return NotFound(f"tenant {tenant} has reported no usage for the profile {name}")


class Profiles:
    def __init__(self, context: Context, leader: LeaderState) -> None:
        self.learned = ProfileStore(context)
        self._context = context
        self._config = ConfigEdits(context)
        leader.timers.rules.append(TimerRule(_step_due, partial(_step, context.clock)))

    async def size(self, spec: RequestSpec) -> RequestSpec:
        """What to book for a request as it was sent."""
        if not spec.names_profiles:
            return spec
        names = sorted({member.profile for member in spec.members if member.margin is not None})
        config = await self._config.current()
        learned = await self.learned.find(spec.tenant, names) if names else {}
        try:
            for name in (member.profile for member in spec.members):
                if cause := config.unreadable(PROFILE_KIND, NamedProfile).get(name):
                    raise PolicyFailed(f"the profile {name} is broken: {cause}", reasons={})
            return sized(spec, config.of(PROFILE_KIND, NamedProfile), learned)
        except (Invalid, PolicyFailed, TooLarge):
            # A profile that has gone or changed must not turn the repeat of a stored request into an error.
            node, _ = await self._context.persist(lambda _ring: self._context.look_up(spec.key))
            if (record := live_request(node)) and record.asked and record.asked.same_content(spec):
                return record.spec.rewound
            raise


def _step_due(record: RequestRecord) -> Due | None:
    """From the request's start: a span that began anew with each change of the ring might never end."""
    seconds = next_step_seconds(record.spec) if record.state == PLACED else None
    return None if seconds is None else Due(seconds, since=record.started_at)


def _step(clock: Clock, record: RequestRecord, _now: float) -> RequestRecord:
    """Takes every step that is due, and at least the one that the timer was set for."""
    return stepped_record(record, max(clock.elapsed(record.started_at), next_step_seconds(record.spec) or 0.0))
