"""The ledger's identity: made when it is first asked for, and checked for the callers that name it.

While no replica runs, the store's files can be replaced by an older copy, and nothing in them would show it. So a
restart of every replica begins a new incarnation, as a restore does. The clock's last stored time stands for the
backup's: a store that has that write has every earlier one.
"""

from functools import partial

from msgspec import structs

from coordinator.context import Context
from ring import codec
from ring.hashring import Ring
from ring.store import Op, Put, Store
from ring.world import World
from scheduler.model.errors import OtherLedger
from scheduler.model.records import RULES, Identity, Outage
from scheduler.shard.draft import Draft
from scheduler.shard.slice import read_rules

_MOST_ACCEPTED = 16
_MOST_OUTAGES = 64


def new_identity(world: World) -> Identity:
    return Identity(world.token(), world.token(), world.key())


def restored_identity(saved: Identity | None, checksum: str, world: World) -> Identity:
    """A backup of format 1 has none. Its id comes from the file, so every restore of it gives the same."""
    identity = saved or structs.replace(new_identity(world), id=checksum[:16])
    return _after_outage(identity, identity.saved_at, world.wall_time(), 0, world)


async def restart_ops(store: Store, world: World, saved_at: float, now: float, epoch: int) -> list[Op]:
    """The write that begins a new incarnation, if anybody has asked for the last one."""
    rules, version = await read_rules(store)
    if rules.identity is None:
        return []
    identity = _after_outage(rules.identity, saved_at, now, epoch, world)
    return [Put(RULES, codec.encode(structs.replace(rules, identity=identity)), version)]


def _after_outage(identity: Identity, saved_at: float, now: float, epoch: int, world: World) -> Identity:
    outages = (*identity.outages, Outage(identity.incarnation, saved_at, now))[-_MOST_OUTAGES:]
    return structs.replace(identity, incarnation=world.token(), saved_at=0.0, outages=outages, first_epoch=epoch)


class Identities:
    def __init__(self, context: Context) -> None:
        self._context = context

    async def read(self) -> Identity:
        """As of now. It waits for a restore that is under way."""
        return await self._context.persist(partial(self._settle, None))

    async def accept(self, other: str) -> Identity:
        return await self._context.persist(partial(self._settle, other))

    async def require(self, incarnation: str) -> None:
        """Only a caller that seems wrong costs a read."""
        known = self._context.shard.slice.rules.identity
        if (known and known.incarnation == incarnation) or (await self.read()).incarnation == incarnation:
            return
        raise OtherLedger(
            "the ledger has been replaced, restored or restarted since this caller last asked for its identity"
        )

    async def _settle(self, accepted: str | None, _ring: Ring) -> Identity:
        def decide(draft: Draft) -> Identity:
            identity = draft.rules.identity or new_identity(self._context.world)
            if accepted and accepted not in (identity.id, *identity.accepted):
                identity = structs.replace(identity, accepted=(*identity.accepted, accepted)[-_MOST_ACCEPTED:])
            if identity != draft.rules.identity:
                draft.change_rules(structs.replace(draft.rules, identity=identity))
            return identity

        return await self._context.shard.submit(decide, None)
