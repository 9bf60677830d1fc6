"""Commit under a fence, and find out what became of a commit whose reply was lost.

Invariant: a transaction lands only while its epoch is current and its writer's fence stands where the writer left
it. Each write moves the fence and signs it. After an unknown outcome the writer moves the fence by itself: either
that succeeds, and the lost write can never land, or the signature shows that it already has.
"""

from collections.abc import Sequence

from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_fixed

from ring import journal
from ring.errors import RingMoved, Unavailable
from ring.hashring import RingMember
from ring.membership import RING, Membership, fence_path
from ring.store import Check, Committed, Conflict, Op, Put, Store, Unknown

_GUARDS = 2
_WRITTEN, _ADVANCED = b"written", b"advanced"
_RESOLVE_TRIES, _RESOLVE_PAUSE_SECONDS = 20, 0.1
_COUNTER_LIMIT = 2**30  # Versions and journal numbers have 31 bits. A new seat starts both again.


class Writer:
    """The fenced writer of one membership. The caller keeps one transaction in flight at a time."""

    def __init__(self, store: Store, membership: Membership, seat: RingMember) -> None:
        self.seat = seat
        self._store = store
        self._membership = membership
        self._fence = fence_path(seat)
        self._version = 0
        self._in_doubt = False

    async def commit(self, epoch: int, ops: Sequence[Op], entry: bytes | None = None) -> Committed | Conflict | None:
        """Commit `ops` and journal `entry`. None means that the transaction was lost, and never will land.

        `Unavailable` leaves the outcome open, until `resolve` has succeeded.
        """
        await self.resolve()
        writes = not all(isinstance(op, Check) for op in ops)
        fence = Put(self._fence, _WRITTEN, self._version) if writes else Check(self._fence, self._version)
        tail = [journal.append(epoch, entry)] if entry is not None else []
        outcome = await self._store.commit([fence, Check(RING, epoch), *ops, *tail])
        if isinstance(outcome, Unknown):
            self._in_doubt = writes
            return Committed() if await self._resolve_patiently() else None
        if isinstance(outcome, Committed):
            self._version += writes
            if max(self._version, outcome.sequence or 0) > _COUNTER_LIMIT:
                self._membership.resign(self.seat)
            return outcome
        if outcome.index == 0:
            raise self._lost_seat()
        if not _GUARDS <= outcome.index < _GUARDS + len(ops):
            self._membership.mark_stale()
            raise RingMoved(f"ring {epoch} is no longer current")
        return Conflict(outcome.index - _GUARDS)

    async def resolve(self) -> bool:
        """Close the question of a lost write, if there is one, and say whether it landed."""
        if not self._in_doubt:
            return False
        outcome = await self._store.commit([Put(self._fence, _ADVANCED, self._version)])
        if isinstance(outcome, Unknown):
            raise Unavailable("the store did not confirm a write")
        # Either way the fence has now left this version, by the lost write or by an advance.
        (fence,) = await self._store.read([self._fence])
        if fence is None:
            self._membership.resign(self.seat)
            raise Unavailable("this replica's session ended during a write")
        self._version, self._in_doubt = fence.version, False
        return fence.data == _WRITTEN

    async def _resolve_patiently(self) -> bool:
        """Most lost connections are back within a second, and then callers need never know."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Unavailable),
            stop=stop_after_attempt(_RESOLVE_TRIES),
            wait=wait_fixed(_RESOLVE_PAUSE_SECONDS),
            reraise=True,
        )
        try:
            return await retrying(self.resolve)
        except Unavailable as error:  # Never `Unreachable`, which would say that the write had no effect.
            raise Unavailable(error.detail) from error

    def _lost_seat(self) -> RingMoved:
        self._membership.resign(self.seat)
        return RingMoved("this replica has lost its place in the ring")
