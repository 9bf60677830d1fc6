"""The shard picker: round-robin over the shards whose digest shows room."""

import asyncio
from collections.abc import Sequence

from coordinator import calls
from coordinator.context import Context
from ring.hashring import Ring
from scheduler.model.requests import RequestSpec
from scheduler.shard.digest import Digest, digest_of, sparing_gpu_hosts

_BUSY_CALLS = 6
_BUSY_TURN = 8  # Under load a turn is several requests, which then share their frames and their transaction.
_LONGEST_TURN = 48  # Only while the load lasts, so that a burst is still spread over all shards.
_CROWD_PER_STEP = 16
_GOSSIP_SECONDS = 0.1
_REPEAT_EVERY = 4  # An unchanged digest is sent again this often, as a sign of life.
_SILENT_AFTER = 15  # In rounds of gossip and not in seconds, so that this replica's own pause silences nobody.


def send_digest(context: Context, digest: Digest) -> None:
    for name in context.membership.ring.members:
        context.link.notify(name, calls.GOSSIP, calls.Gossip(context.name, digest))


class ShardPicker:
    """Orders the shards that a request will try."""

    def __init__(self, context: Context) -> None:
        self.digests: dict[str, Digest] = {}
        self.open_calls = 0
        self._context = context
        self._unheard: dict[str, int] = {}
        """For each peer that has gossiped, the rounds since."""
        self._turn = self._served = 0
        self._crowd = self._crowd_at_gossip = 0
        """How many requests have met a busy replica since its last lull."""
        context.link.serve(calls.GOSSIP, self._hear)

    def order(self, spec: RequestSpec, ring: Ring) -> list[str]:
        """The shards to try. One that is exhausted, or cannot be reached, is skipped."""
        link, digests = self._context.link, self.digests
        return self.rotated(
            [
                name
                for name in ring.members
                if link.reaches(name) and (name not in digests or digests[name].may_hold(spec))
            ]
        )

    def sparing_gpu_hosts(self, spec: RequestSpec, shards: Sequence[str]) -> list[str]:
        """Those to ask first, each for a place on hosts without GPUs."""
        return sparing_gpu_hosts(spec, shards, self.digests)

    def rotated(self, shards: Sequence[str]) -> list[str]:
        if not shards:
            return []
        first = self._turn % len(shards)
        self._served += 1
        busy = self.open_calls >= _BUSY_CALLS
        self._crowd += busy
        if self._served >= max(_BUSY_TURN if busy else 1, min(self._crowd // _CROWD_PER_STEP, _LONGEST_TURN)):
            self._turn, self._served = self._turn + 1, 0
        return [*shards[first:], *shards[:first]]

    async def gossip(self) -> None:
        context, table = self._context, self._context.shard.slice.table
        digest, digested, quiet = Digest(), -1, 0
        while True:
            await asyncio.sleep(_GOSSIP_SECONDS)
            self._notice_lull()
            self._notice_silence()
            quiet += 1
            if not context.shard.ready or (table.changes == digested and quiet < _REPEAT_EVERY):
                continue
            if table.changes != digested:
                digest = digest_of(table)
            digested, quiet, members = table.changes, 0, context.membership.ring.members
            self.digests = {name: heard for name, heard in self.digests.items() if name in members}
            self.digests[context.name] = digest
            send_digest(context, digest)

    def _notice_lull(self) -> None:
        if self._crowd == self._crowd_at_gossip:
            self._crowd = 0
        self._crowd_at_gossip = self._crowd

    def _notice_silence(self) -> None:
        members = self._context.membership.ring.members
        self._unheard = {name: rounds + 1 for name, rounds in self._unheard.items() if name in members}
        for name, rounds in self._unheard.items():
            if rounds == _SILENT_AFTER:
                self._context.link.set_silent(name, True)

    async def _hear(self, gossip: calls.Gossip) -> calls.Done:
        if gossip.shard != self._context.name:
            self._unheard[gossip.shard] = 0
            self._context.link.set_silent(gossip.shard, False)
        self.digests[gossip.shard] = gossip.digest
        return calls.Done()
