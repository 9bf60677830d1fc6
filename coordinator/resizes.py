"""Resize a member in place. The coordinator does it, since growth counts against quotas and the reservation."""

from collections.abc import Iterator, Mapping

from msgspec import Struct, structs

from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import holder, require_placed
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.policy.evaluation import permit_growth
from coordinator.queue.service import Queue
from coordinator.queue_signals import Entered, offer_room_of
from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.booking import added, rebook
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Conflicted, NoFit, NoRoom
from scheduler.model.hosts import HOST_LABEL, Host, Usage
from scheduler.model.records import RESERVED, Reservation, live_request
from scheduler.model.requests import Member, RequestRecord, RequestSpec
from scheduler.model.selectors import Requirement
from scheduler.placement.accounts import accounts_of
from scheduler.placement.fit import NO_MASK
from scheduler.placement.place import place
from scheduler.placement.resizing import member_index, resized, shortages
from scheduler.placement.snapshot import NO_POLICIES
from scheduler.plan.plan import Change, Plan, by_host_and_member
from scheduler.plan.validate import check_calendar, growing
from scheduler.shard.slice import read_hosts


class Resize(Struct, frozen=True):
    key: str
    uid: str | None
    member: str | None
    amounts: Amounts
    epoch: int = 0


_RESIZE = Method("resize", Resize, Entered)


class Resizes:
    """The resize service. Any replica takes a call, and the leader decides it."""

    def __init__(self, context: Context, leader: LeaderState, applier: Applier, queue: Queue) -> None:
        self._context = context
        self._leader = leader
        self._applier = applier
        self._queue, self._planner = queue, queue.planner
        context.link.serve(_RESIZE, self._resize)

    async def resize(self, resize: Resize) -> RequestRecord:
        entered = await self._context.call_leader_once(_RESIZE, lambda epoch: structs.replace(resize, epoch=epoch))
        return entered.record

    async def _resize(self, resize: Resize) -> Entered:
        context, uid = self._context, resize.uid
        while True:
            ring = context.ring_at(resize.epoch)
            node, claim = await context.look_up(resize.key)
            old = holder(resize.key, uid, live_request(node))
            require_placed(old)
            uid, hosts = old.uid, await read_hosts(context.store, old.hosts)
            index = member_index(old, resize.member)
            try:
                new, evictions = await self._fitted(old, index, resize.amounts, hosts)
            except Conflicted:
                continue
            self._require_open(hosts, old, new)
            config = context.shard.slice.rules.config  # Taken first: the policies may be replaced while they are asked.
            await permit_growth(context, old, new)
            try:
                if new is not old:
                    spare_of = await self._require_spare(old, new, evictions)
                    change = Change(resize.key, claim, old, new)
                    await self._applier.apply(
                        ring, Plan((*evictions, change), config, old.started_at, spare_of=spare_of)
                    )
                    for _ in evictions:
                        context.meter.count("preemption")
            except (Conflicted, NoFit):
                continue  # Something has changed since the reads above, which alone may refuse.
            await offer_room_of(context, old)
            return Entered(new)

    async def _fitted(
        self, old: RequestRecord, index: int, amounts: Amounts, hosts: Mapping[str, Host]
    ) -> tuple[RequestRecord, list[Change]]:
        """The request at its new size, and the evictions that make room for it. Raises `NoRoom`."""
        try:
            return _checked(old, index, amounts, hosts), []
        except NoFit as lack:
            reasons = shortages(old, index, amounts, hosts)
            refusal = NoRoom(
                f"{lack.detail} at the new size ({', '.join(reasons)}); the old size stands", reasons=reasons
            )
        if self._context.shard.slice.rules.lowest_preemptible is None:
            raise refusal
        async with self._leader.snapshot() as snapshot:
            evictor = self._queue.evictor(snapshot)
            for growth in _growth_by_host(old, index, amounts):
                if not place(snapshot, growth).grants and not evictor.make_room(growth, NO_POLICIES, NO_MASK):
                    raise refusal
            try:
                new = _checked(old, index, amounts, snapshot.table.hosts)
            except NoFit:  # The sums fit, but one device or cell is full.
                raise refusal from None
            return new.evicting(evictor.victims), evictor.changes(old.spec)

    def _require_open(self, hosts: Mapping[str, Host], old: RequestRecord, new: RequestRecord) -> None:
        """Work that overlaps a window of the calendar stays, but does not grow."""
        if calendar := calendar_in(self._context.shard.slice.config, self._context.world.wall_time()):
            try:
                check_calendar(calendar, hosts, new, list(growing(old, new)))
            except NoFit as closed:
                raise NoRoom(f"{closed.detail}; the old size stands", **closed.facts) from None

    async def _require_spare(
        self, old: RequestRecord, new: RequestRecord, evictions: list[Change]
    ) -> Reservation | None:
        """The reservations that stand, once those that bind the request are known to spare the room."""
        rules, spec = self._context.shard.slice.rules, new.spec
        reservation = rules.binding(spec, old.started_at)
        if reservation is None or not (reservation.quota or reservation.overlaps(old.debits)):
            return None
        growth = {name: amount - old.spec.demand.get(name, 0) for name, amount in spec.demand.items()}
        async with self._leader.snapshot() as snapshot:
            if refusal := self._planner.reservations.quota_refusal(spec, old.started_at, growth):
                accounts = accounts_of(snapshot, self._context.shard.slice.config, self._leader.requests.used)
                raise accounts.refusal(spec.tenant, growth) or refusal
            if promise := self._planner.reservations.binding(spec, old.started_at):
                for victim in (each.old for each in evictions if each.old):
                    snapshot.credit(victim)
                promise.hide_hosts(snapshot)
                for name, usage in _rebooked(snapshot.table.hosts, old, new).items():
                    before, capacity = (
                        snapshot.table.hosts[name].usage.amounts,
                        snapshot.table.hosts[name].spec.capacity,
                    )
                    if any(used > max(before.get(r, 0), capacity.get(r, 0)) for r, used in usage.amounts.items()):
                        detail = f"the room on host {name} is reserved for a waiting request; the old size stands"
                        raise NoRoom(detail, reasons={RESERVED: 1})
        return rules.reservation


def _checked(old: RequestRecord, index: int, amounts: Amounts, hosts: Mapping[str, Host]) -> RequestRecord:
    """Raises `NoFit`."""
    new = resized(old, index, amounts, hosts)
    rebook(hosts, old, new)
    return new


def _growth_by_host(old: RequestRecord, index: int, amounts: Amounts) -> Iterator[RequestSpec]:
    """What the member gains on each of its hosts, as a request for that host alone."""
    had = old.spec.members[index].resources
    more = {name: amount - had.get(name, 0) for name, amount in sorted(amounts.items()) if amount > had.get(name, 0)}
    for (host, member), count in by_host_and_member(old.debits).items():
        if member == index:
            growth = Member(
                {name: amount * count for name, amount in more.items()}, where=(Requirement(HOST_LABEL, "in", (host,)),)
            )
            yield structs.replace(old.spec, members=(growth,), constraints=(), executes=False)


def _rebooked(hosts: Mapping[str, Host], old: RequestRecord, new: RequestRecord) -> dict[str, Usage]:
    usages = {name: hosts[name].usage for name in old.hosts if name in hosts}
    for record, sign in ((old, -1), (new, 1)):
        for grant in record.debits:
            if grant.host in usages:
                usages[grant.host] = added(usages[grant.host], record.spec.members[grant.member], grant, sign, False)
    return usages
