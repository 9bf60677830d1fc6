"""A replica's side of a backup or an audit: pages of stored records, and those that the journal names since.

A record is read again after every entry that names it. So when the journal holds no entry after the last read, the
caller's copy is the store as it stood at that moment. Under steady writes that would never happen, as each round of
reads takes time; so the shards are paused for the last rounds. It is still the journal that proves the moment.
"""

from dataclasses import dataclass, field

from coordinator.backup.kinds import KINDS, touched_paths
from coordinator.backup.messages import CatchUp, Changes, Mark, Page, Start
from coordinator.backup.shards import Shards
from coordinator.backup.walking import PATHS_PER_READ, read_ring, walk
from coordinator.context import Context
from ring import codec, journal
from ring.errors import Unavailable
from ring.journal import Position
from scheduler.errors import InUse
from scheduler.loading import read_rules
from scheduler.pauses import PAUSE_SECONDS
from scheduler.records import TOMBSTONE, Entry, Rules

NODES_PER_REPLY = 10_000
BYTES_PER_REPLY = 4 * 2**20
_MANY_ENTRIES = 250


@dataclass
class _Reply:
    position: Position
    records: dict[str, bytes | None] = field(default_factory=dict)
    size: int = 0

    @property
    def full(self) -> bool:
        return len(self.records) >= NODES_PER_REPLY or self.size >= BYTES_PER_REPLY


class Exports:
    def __init__(self, context: Context, shards: Shards) -> None:
        self._store = context.store
        self._world = context.world
        self._shards = shards

    async def start(self) -> Start:
        session = await self._synced()
        rules, began_at = await self._rules(), self._world.wall_time()
        head = await journal.head(self._store)
        ring, _ = await read_ring(self._store)
        self._check_session(session)
        return Start(Mark(head.epoch, head.sequence, rules.restores), ring.format, began_at)

    async def page(self, cursor: str | None) -> Page:
        session = await self._synced()
        records: list[tuple[str, bytes]] = []
        seen, size, following = 0, 0, None
        async for nodes in walk(self._store, KINDS, cursor or ""):
            records += [(path, node.data) for path, node in nodes if node.data != TOMBSTONE]
            seen += len(nodes)
            size += sum(len(node.data) for _, node in nodes)
            if seen >= NODES_PER_REPLY or size >= BYTES_PER_REPLY:
                following = nodes[-1][0]
                break
        self._check_session(session)
        return Page(records, following)

    async def changes(self, question: CatchUp) -> Changes:
        session = await self._synced()
        reply = _Reply(Position(question.since.epoch, question.since.sequence))
        entries = await self._follow(reply)
        if entries and question.finish:
            with self._shards.paused():
                deadline = self._world.now() + PAUSE_SECONDS
                while entries and not reply.full and self._world.now() < deadline:
                    entries = await self._follow(reply)
        rules = await self._rules()
        if rules.restores != question.since.restores:
            raise InUse("the cluster was restored while it was being read; run the command again")
        ring, _ = await read_ring(self._store)
        self._check_session(session)
        mark = Mark(reply.position.epoch, reply.position.sequence, question.since.restores)
        behind = reply.full or entries >= _MANY_ENTRIES
        return Changes(list(reply.records.items()), mark, ring.format, behind, not entries, codec.encode(rules))

    async def _follow(self, reply: _Reply) -> int:
        """Read again what the journal's next page names, until the reply is full. Returns that page's length."""
        try:
            entries, _ = await journal.read_entries(self._store, reply.position)
        except journal.Trimmed:
            raise InUse("the journal was trimmed before it could be read; run the command again") from None
        fresh: set[str] = set()
        waiting: list[str] = []
        for number, (position, data) in enumerate(entries, start=1):
            paths = set(touched_paths(codec.decode(data, Entry))) - fresh
            fresh |= paths
            waiting += sorted(paths)
            if len(waiting) >= PATHS_PER_READ or number == len(entries):
                for path, node in zip(waiting, await self._store.read(waiting), strict=True):
                    reply.records[path] = node.data if node and node.data != TOMBSTONE else None
                    reply.size += len(node.data) if node else 0
                reply.position, waiting = position.following(), []
                if reply.full:
                    break
        return len(entries)

    async def _rules(self) -> Rules:
        rules, _ = await read_rules(self._store)
        if rules.restoring:
            raise InUse("a restore is under way; finish it, or drop it with `ringyard restore --abandon`")
        return rules

    async def _synced(self) -> int | None:
        """The caller's last call may have gone to a replica whose view of the store is ahead of this one's."""
        session = self._store.session
        await self._store.sync()
        return session

    def _check_session(self, session: int | None) -> None:
        """Only within one session do reads never go back in time."""
        if self._store.session != session:
            raise Unavailable("this replica's session with the store ended during the read")
