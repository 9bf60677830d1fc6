"""Keep this replica in the ring, and the ring record in step with who is alive.

A member has two ephemeral nodes: one claims its name, the other is its fence. Any member brings the ring record up
to date, by compare-and-set.
"""

import asyncio
import logging
from collections.abc import Callable, Mapping

from ring import codec, journal
from ring.errors import Fault, Unavailable
from ring.hashring import Ring, RingMember, RingRecord, successor
from ring.store import ANY_VERSION, Check, Committed, Create, Delete, Node, Op, Put, Store
from ring.tasks import Signal, wait_at_most
from ring.world import World

log = logging.getLogger(__name__)

RING = "/ring"
_MEMBERS = "/members"
_FENCES = "/fences"
_RECHECK_SECONDS = 2.0
_RETRY_SECONDS = 0.2


class NameTaken(Fault):
    """Another live replica has this name."""


class OlderMembers(Fault):
    """Replicas of an earlier format are alive. They and this one cannot talk to each other."""


def fence_path(member: RingMember) -> str:
    return f"{_FENCES}/{member.incarnation}"


class Membership:
    """One replica's registration in the ring, and its view of the other members."""

    def __init__(
        self,
        store: Store,
        world: World,
        name: str,
        url: str,
        skeleton: Mapping[str, bytes],
        name_wait: float,
        on_change: Callable[[], None],
    ) -> None:
        """`skeleton` holds the nodes, parents first, that must exist before this replica joins.

        `name_wait` is how long to wait for a predecessor of the same name, or of an earlier format, to expire.
        """
        self.name = name
        self.newest_format = codec.FORMAT
        self.changed = Signal()
        self.ring = Ring(-1, RingRecord())
        self.seat: RingMember | None = None
        self._store = store
        self._world = world
        self._url = url
        self._skeleton = {
            RING: codec.encode(RingRecord()),
            **dict.fromkeys((_MEMBERS, _FENCES, journal.JOURNAL), b""),
            **skeleton,
        }
        self._name_wait = name_wait
        self._on_change = on_change
        self._name_taken_since: float | None = None
        self._older_since: float | None = None
        self._session: int | None = None
        self._resigned: RingMember | None = None
        self._stale = asyncio.Event()

    @property
    def joined(self) -> bool:
        """Connected, and listed in the latest ring that this replica has seen."""
        seat = self.seat
        return seat is not None and self._store.session == self._session and self.ring.members.get(self.name) == seat

    def mark_stale(self) -> None:
        self._stale.set()

    def resign(self, seat: RingMember) -> None:
        """Give up a seat that can no longer write, and take a new one."""
        self._resigned = seat
        if self.seat == seat:
            self.seat = None
        self.mark_stale()

    async def run(self) -> None:
        """Runs until cancelled. Raises `NameTaken`, `OlderMembers` or `FormatTooNew` if this replica cannot join."""
        self._store.open(self.mark_stale)
        last_failure = ""
        while True:
            self._stale.clear()
            pause = _RECHECK_SECONDS
            try:
                if not await self._reconcile():
                    pause = _RETRY_SECONDS
                last_failure = ""
            except Unavailable as error:
                if error.detail != last_failure and self._session is not None:
                    log.warning("%s: %s", self.name, error.detail)
                last_failure, pause = error.detail, _RETRY_SECONDS
            self._on_change()
            self.changed.fire()
            await wait_at_most(self._stale, pause)

    async def _reconcile(self) -> bool:
        await self._store.sync()
        seat = await self._take_seat()
        if seat is None:
            return False
        await self._store.watch(RING)
        await self._store.watch(_MEMBERS)
        # The record before the members: the other way round, an older list could replace a newer one.
        (node,) = await self._store.read([RING])
        live = await self._live()
        if node is None:
            raise Unavailable("the ring record is missing from the store")
        epoch, record = node.version, self._readable(node)
        if self._waits_for_older(record, live):  # One may have joined at the same moment as this replica.
            return False
        wanted = successor(record, (member for member in live if member.newest_format >= record.format))
        if wanted != record:
            update: list[Op] = [
                Check(fence_path(seat), ANY_VERSION),
                Put(RING, codec.encode(wanted), epoch),
                Create(journal.segment(epoch + 1)),
            ]
            if not isinstance(await self._store.commit(update), Committed):
                return False
            if wanted.format > record.format:
                log.info("%s: the cluster now writes format %d; older releases cannot join", self.name, wanted.format)
            epoch, record = epoch + 1, wanted
        if (epoch, record) != (self.ring.epoch, self.ring.record):
            self.ring = Ring(epoch, record)
            log.info("%s: ring %d is %s", self.name, epoch, ", ".join(self.ring.members))
        return True

    async def _take_seat(self) -> RingMember | None:
        path, session = f"{_MEMBERS}/{self.name}", self._store.session
        ring, node = await self._store.read([RING, path])
        if ring is not None:
            record = self._readable(ring)
            if record.format < self.newest_format and self._waits_for_older(record, await self._live()):
                return None
        if node is not None and node.session != session:
            self.seat = None
            self._wait_for_name(codec.decode(node.data, RingMember))
            return None
        self._name_taken_since = None
        seat = codec.decode(node.data, RingMember) if node else None
        if seat is None or seat == self._resigned:
            self.seat = None
            ops = await self._missing_skeleton() if seat is None else await self._vacate(path, seat)
            seat = RingMember(self.name, self._url, self._world.token(), self.newest_format)
            if ring is not None:  # If the format has risen since it was read, not even the seat is written.
                ops.append(Check(RING, ring.version))
            ops += [Create(path, codec.encode(seat), ephemeral=True), Create(fence_path(seat), ephemeral=True)]
            if not isinstance(await self._store.commit(ops), Committed):
                return None
        self.seat, self._session = seat, session
        return seat

    async def _live(self) -> list[RingMember]:
        (names,) = await self._store.children([_MEMBERS])
        nodes = await self._store.read([f"{_MEMBERS}/{name}" for name in names])
        return [codec.decode(node.data, RingMember) for node in nodes if node]

    def _waits_for_older(self, record: RingRecord, live: list[RingMember]) -> bool:
        """One that was killed looks alive until its session expires, so the refusal comes only after that long."""
        older = [member for member in live if record.format <= member.newest_format < self.newest_format]
        if not older:
            self._older_since = None
            return False
        refusal = (
            f"this release writes format {self.newest_format} and cannot work beside the live replicas of format "
            f"{older[0].newest_format} ({', '.join(member.name for member in older)}). "
            "Stop all old replicas, then start the new ones"
        )
        if self._older_since is None:
            self._older_since = self._world.now()
            log.warning("%s: %s; waiting %.0f s for them to leave", self.name, refusal, self._name_wait)
        elif self._world.now() - self._older_since > self._name_wait:
            raise OlderMembers(refusal)
        return True

    def _readable(self, ring: Node) -> RingRecord:
        record = codec.decode(ring.data, RingRecord)
        if record.format > self.newest_format:
            raise codec.too_new(record.format, self.newest_format)
        return record

    async def _missing_skeleton(self) -> list[Op]:
        paths = list(self._skeleton)
        missing = [path for path, node in zip(paths, await self._store.read(paths), strict=True) if node is None]
        ops: list[Op] = [Create(path, self._skeleton[path]) for path in missing]
        return [*ops, Create(journal.segment(0))] if RING in missing else ops

    async def _vacate(self, path: str, seat: RingMember) -> list[Op]:
        (fence,) = await self._store.read([fence_path(seat)])
        return [Delete(each, ANY_VERSION) for each in ([path, fence_path(seat)] if fence else [path])]

    def _wait_for_name(self, holder: RingMember) -> None:
        now = self._world.now()
        if self._name_taken_since is None:
            self._name_taken_since = now
            log.info("%s: waiting for the earlier replica of this name, at %s, to expire", self.name, holder.url)
        # A replica that has served keeps waiting: the holder is most likely its own expiring session.
        elif self._session is None and now - self._name_taken_since > self._name_wait:
            raise NameTaken(f"the name {self.name} belongs to a live replica at {holder.url}; choose another --name")
