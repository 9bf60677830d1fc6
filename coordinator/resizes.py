"""Resize a member in place. The coordinator does it, since growth counts against quotas and the reservation."""

from collections.abc import Mapping

from msgspec import Struct, structs

from coordinator.commit.applier import Applier
from coordinator.commit.lifecycle import holder, require_placed
from coordinator.context import Context
from coordinator.leader.state import LeaderState
from coordinator.policy.evaluation import permit_growth
from coordinator.queue.planner import QueuePlanner
from coordinator.queue_signals import Entered, offer_room_of
from ring.errors import GaveUp, Unavailable, Unreachable
from ring.hashring import Ring
from ring.link import Method
from scheduler.model.amounts import Amounts
from scheduler.model.booking import added, rebook
from scheduler.model.calendar import calendar_in
from scheduler.model.errors import Conflicted, NoFit, NoRoom
from scheduler.model.hosts import Host, Usage
from scheduler.model.records import Reservation, live_request
from scheduler.model.requests import RequestRecord
from scheduler.placement.accounts import accounts_of
from scheduler.placement.resizing import member_index, resized, shortages
from scheduler.plan.plan import Change, Plan
from scheduler.plan.validate import check_calendar, growing
from scheduler.shard.reservations import RESERVED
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

    def __init__(self, context: Context, leader: LeaderState, applier: Applier, planner: QueuePlanner) -> None:
        self._context = context
        self._leader = leader
        self._applier = applier
        self._planner = planner
        context.link.serve(_RESIZE, self._resize)

    async def resize(self, resize: Resize) -> RequestRecord:
        async def attempt(ring: Ring) -> RequestRecord:
            try:
                sent = structs.replace(resize, epoch=ring.epoch)
                return (await self._context.link.call(ring.coordinator, _RESIZE, sent)).record
            except Unreachable:
                raise
            except Unavailable as error:  # Were it sent again, the lost copy could land after a later resize.
                raise GaveUp(error.detail) from error

        return await self._context.persist(attempt)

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
                new = resized(old, index, resize.amounts, hosts)
                rebook(hosts, old, new)
            except NoFit as lack:
                reasons = shortages(old, index, resize.amounts, hosts)
                detail = f"{lack.detail} at the new size ({', '.join(reasons)}); the old size stands"
                raise NoRoom(detail, reasons=reasons) from None
            except Conflicted:
                continue
            self._require_open(hosts, old, new)
            config = context.shard.slice.rules.config  # Taken first: the policies may be replaced while they are asked.
            await permit_growth(context, old, new)
            try:
                if new is not old:
                    spare_of = await self._require_spare(old, new)
                    change = Change(resize.key, claim, old, new)
                    await self._applier.apply(ring, Plan((change,), config, old.started_at, spare_of=spare_of))
            except (Conflicted, NoFit):
                continue  # Something has changed since the reads above, which alone may refuse.
            await offer_room_of(context, old)
            return Entered(new)

    def _require_open(self, hosts: Mapping[str, Host], old: RequestRecord, new: RequestRecord) -> None:
        """Work that overlaps a window of the calendar stays, but does not grow."""
        if calendar := calendar_in(self._context.shard.slice.config, self._context.world.wall_time()):
            try:
                check_calendar(calendar, hosts, new, list(growing(old, new)))
            except NoFit as closed:
                raise NoRoom(f"{closed.detail}; the old size stands", **closed.facts) from None

    async def _require_spare(self, old: RequestRecord, new: RequestRecord) -> Reservation | None:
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


def _rebooked(hosts: Mapping[str, Host], old: RequestRecord, new: RequestRecord) -> dict[str, Usage]:
    usages = {name: hosts[name].usage for name in old.hosts if name in hosts}
    for record, sign in ((old, -1), (new, 1)):
        for grant in record.debits:
            if grant.host in usages:
                usages[grant.host] = added(usages[grant.host], record.spec.members[grant.member], grant, sign, False)
    return usages
