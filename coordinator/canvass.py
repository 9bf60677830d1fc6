"""Ask the whole cluster what it can do for a set."""

from collections.abc import Mapping

from coordinator import calls
from coordinator.context import Context
from coordinator.market import Market
from coordinator.shared_ledger import SharedLedger
from coordinator.verdicts import counted_refusal
from ring.errors import Unavailable, Unreachable
from ring.hashring import Ring
from scheduler.hosts import HOST_LABEL
from scheduler.needs import Standing, Surroundings
from scheduler.requests import RequestSpec
from scheduler.screening import Screening
from scheduler.shared import Group, Pool, standing_group


class Canvass:
    """One look at the cluster. Nothing is written, so whatever fails here is `Unreachable`."""

    def __init__(self, context: Context, ledger: SharedLedger, ring: Ring, attempt: calls.Attempt) -> None:
        self.groups: Mapping[str, Group] = {}
        self.silence: Unreachable | None = None
        """Set if a shard gave no offer. Then a placement may stand, but no refusal."""
        self._context = context
        self._ledger = ledger
        self._ring = ring
        self._attempt = attempt

    async def market(self, within: str = "") -> Market:
        """Raises the refusal if counting is enough to prove one. `within` confines the offers to a hold."""
        order = self._attempt.order
        try:
            around = await self.surroundings()
            inquiry = calls.Inquiry(self._ring.epoch, order.spec, order.dry_run, within, around)
            offers, silence = await self._context.ask_all(self._ring.members, calls.OFFER, inquiry)
            if silence and not (offers and order.spec.plain):  # Rules and wishes are about the whole cluster.
                raise silence
        except Unavailable as error:
            raise error if isinstance(error, Unreachable) else Unreachable(error.detail) from None
        self.silence = Unreachable(silence.detail) if silence else None
        for constraint in order.spec.constraints:
            standing_group(self.groups, constraint)  # Raises if the group stands with another rule.
        market = Market(order.spec, around, list(offers.values()))
        if refusal := counted_refusal(order.spec, market.tallies):
            raise self.silence or refusal
        return market

    async def surroundings(self) -> Surroundings:
        spec, uncordoned = self._attempt.order.spec, self._attempt.assume.uncordoned
        screening = self._attempt.order.screening or Screening()
        if not spec.shares_records:
            return Surroundings(uncordoned=uncordoned, screening=screening)
        wanted = {resource for member in spec.members for resource in member.shared}
        await self._context.shard.barrier()  # Even this replica's own release may be unseen, if its reply was lost.
        shared = await self._ledger.read(await self._ledger.pool_names() if wanted else [], spec)
        self.groups = shared.groups_of(spec)
        pools = [pool for pool in shared.pools.values() if wanted & pool.spec.resources.keys()]
        reservation = self._context.shard.slice.rules.reservation
        if reservation and reservation.binds(spec, self._context.world.wall_time()):
            pools = [Pool(p.spec, p.spec.resources) if p.spec.name in reservation.pools else p for p in pools]
        return Surroundings(await self._standing(spec) if shared.groups else [], pools, uncordoned, screening)

    async def _standing(self, spec: RequestSpec) -> list[Standing]:
        standing = []
        for constraint in spec.constraints:
            group = self.groups.get(constraint.group)
            if group is None:
                standing.append(Standing())
                continue
            values = await self._values(constraint.by, [*group.hosts, *group.other_hosts])
            standing.append(Standing.of(group, values))
        return standing

    async def _values(self, label: str, hosts: list[str]) -> dict[str, str]:
        if label == HOST_LABEL:
            return dict(zip(hosts, hosts, strict=True))
        question = calls.LabelQuestion(self._ring.epoch, label, hosts)
        answers, silence = await self._context.ask_all(self._ring.by_owner(hosts), calls.LABEL_VALUES, question)
        if silence:
            raise silence
        return {host: value for answer in answers.values() for host, value in answer.values.items()}
