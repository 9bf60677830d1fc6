"""The ledger's identity: made when it is first asked for, and checked for the callers that name it."""

from functools import partial

from msgspec import structs

from coordinator.context import Context
from ring.hashring import Ring
from ring.world import World
from scheduler.model.errors import OtherLedger
from scheduler.model.records import Identity
from scheduler.shard.draft import Draft

_MOST_ACCEPTED = 16


def new_identity(world: World) -> Identity:
    return Identity(world.token(), world.token(), world.key())


def restored_identity(saved: Identity | None, checksum: str, world: World) -> Identity:
    """A backup of format 1 has none. Its id comes from the file, so every restore of it gives the same."""
    identity = saved or structs.replace(new_identity(world), id=checksum[:16])
    return structs.replace(identity, incarnation=world.token(), restored_at=world.wall_time())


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
        raise OtherLedger("the ledger has been replaced or restored since this caller last asked for its identity")

    async def _settle(self, accepted: str | None, _ring: Ring) -> Identity:
        def decide(draft: Draft) -> Identity:
            identity = draft.rules.identity or new_identity(self._context.world)
            if accepted and accepted not in (identity.id, *identity.accepted):
                identity = structs.replace(identity, accepted=(*identity.accepted, accepted)[-_MOST_ACCEPTED:])
            if identity != draft.rules.identity:
                draft.change_rules(structs.replace(draft.rules, identity=identity))
            return identity

        return await self._context.shard.submit(decide, None)
