"""The backup service: a replica's side of backups, audits and restores."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from msgspec import Struct, structs

from coordinator.backup.kinds import BY_NOUN, HOSTS, KINDS, REQUESTS, entry_for, name_at, touched_paths
from coordinator.backup.messages import (
    RECORDS_PER_PART,
    STORED_BYTES,
    LedgerBegin,
    LedgerCatchUp,
    LedgerChanges,
    LedgerMark,
    LedgerPage,
    LedgerPart,
    LedgerProgress,
    LedgerStart,
)
from coordinator.backup.validation import check_document, check_ranges
from coordinator.backup.walking import PATHS_PER_READ, read_ring, walk
from coordinator.calls import Done
from coordinator.context import Context
from coordinator.identity import new_identity, restored_identity
from ring import codec, journal
from ring.errors import FormatTooNew, Unavailable
from ring.hashring import RingRecord
from ring.journal import Position
from ring.link import Method
from ring.membership import RING, fence_path
from ring.store import Check, Committed, Delete, Op, Put, put_or_create
from scheduler.model.config import ConfigItem
from scheduler.model.errors import InUse, Invalid, TooLarge
from scheduler.model.names import shown
from scheduler.model.records import RULES, TOMBSTONE, Entry, Identity, Reservation, Restoring, Rules
from scheduler.model.requests import PLACED, RequestRecord
from scheduler.shard.slice import PAUSE_SECONDS, read_rules

_RELOAD_SECONDS = 5.0


class Pause(Struct, frozen=True):
    id: str
    ended: bool


PAUSE = Method("pause", Pause, Done)
RELOAD = Method("reload", Done, Done)


class Shards:
    """The calls that a backup or a restore makes to every shard. They aid progress; safety rests on none of them."""

    def __init__(self, context: Context) -> None:
        self._context = context
        context.link.serve(PAUSE, self._on_pause)
        context.link.serve(RELOAD, self._on_reload)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Transactions that are in flight still land, and the pause lapses after `PAUSE_SECONDS`."""
        id = self._context.world.token()
        self._tell_all(Pause(id, ended=False))
        try:
            yield
        finally:
            self._tell_all(Pause(id, ended=True))

    async def reload(self) -> None:
        """An idle owner would otherwise notice a restore only at its next transaction."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RELOAD_SECONDS):
                await self._context.ask_all(self._context.membership.ring.members, RELOAD, Done())

    def _tell_all(self, pause: Pause) -> None:
        self._apply(pause)
        for name in self._context.membership.ring.members:
            if name != self._context.name:
                self._context.link.notify(name, PAUSE, pause)

    def _apply(self, pause: Pause) -> None:
        pauses = self._context.shard.slice.pauses
        if pause.ended:
            pauses.end(pause.id)
        else:
            pauses.begin(pause.id)

    async def _on_pause(self, pause: Pause) -> Done:
        self._apply(pause)
        return Done()

    async def _on_reload(self, _: Done) -> Done:
        await self._context.store.sync()
        await self._context.shard.barrier()
        return Done()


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
    """The read side of a backup or an audit: pages of stored records, and those that the journal has named since.

    A record is read again after every entry that names it. So when the journal holds no entry after the last read, the
    caller's copy is the store as it stood at that moment. Under steady writes that would never happen, as each round of
    reads takes time; so the shards are paused for the last rounds. It is still the journal that proves the moment.
    """

    def __init__(self, context: Context, shards: Shards) -> None:
        self._store = context.store
        self._world = context.world
        self._shards = shards

    async def start(self) -> LedgerStart:
        session = await self._synced()
        rules, began_at = await self._rules(), self._world.wall_time()
        head = await journal.head(self._store)
        ring, _ = await read_ring(self._store)
        self._check_session(session)
        return LedgerStart(LedgerMark(head.epoch, head.sequence, rules.restores), ring.format, began_at)

    async def page(self, cursor: str | None) -> LedgerPage:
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
        return LedgerPage(records, following)

    async def changes(self, question: LedgerCatchUp) -> LedgerChanges:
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
        mark = LedgerMark(reply.position.epoch, reply.position.sequence, question.since.restores)
        behind = reply.full or entries >= _MANY_ENTRIES
        return LedgerChanges(list(reply.records.items()), mark, ring.format, behind, not entries, codec.encode(rules))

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


T = TypeVar("T")

_TRIES = 10
_RECORDS_PER_STEP = 400
_BYTES_PER_STEP = 400_000  # With that many of the longest paths, and their journal entry, this still fits.
_NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:@+-]{0,506}")
_WAY_OUT = "drop what it wrote with `ringyard restore --abandon`"


@dataclass(frozen=True)
class _Seen:
    rules: Rules
    version: int
    ring: RingRecord
    epoch: int


class _Write(NamedTuple):
    path: str
    data: bytes
    needs_leader: RequestRecord | None
    """The record, if it is a request that the coordinator may have to act on."""


class Restores:
    """The write side of a restore.

    The rules record says that a restore is under way, which stops every shard, and how many of its records are written.
    Each transaction here replaces that record at its expected version. So the steps form one line whoever takes them, a
    step that is sent twice lands once, and an interrupted restore goes on where it stopped.
    """

    def __init__(self, context: Context, shards: Shards) -> None:
        self._store = context.store
        self._world = context.world
        self._shards = shards

    async def begin(self, begin: LedgerBegin) -> LedgerProgress:
        """Stop the shards of an empty cluster, or say how far an earlier restore of the same file came."""
        for attempt in range(_TRIES):
            seen = await self._look()
            if seen.rules.restoring:
                restoring = _own(seen.rules, begin.backup)
                if restoring.total != begin.total:
                    raise InUse(f"another release began to restore this file; use that one, or {_WAY_OUT}")
                return LedgerProgress(restoring.written, ended=False)
            if begin.format > seen.ring.format:
                raise Invalid(
                    f"the backup has format {begin.format}, but the cluster writes format {seen.ring.format}. "
                    "Nothing was written. Upgrade every replica first"
                )
            with self._shards.paused() if attempt else contextlib.nullcontext():
                unmoved = await self._fences(seen.ring)
                await self._require_empty(seen.rules.restored == begin.backup)
                rules = structs.replace(seen.rules, identity=seen.rules.identity or new_identity(self._world))
                await self._commit(seen, _with(rules, Restoring(begin.backup, begin.total)), unmoved)
        raise Unavailable("other writes kept the restore from beginning")

    async def write(self, part: LedgerPart) -> LedgerProgress:
        if len(part.records) > RECORDS_PER_PART:
            raise TooLarge(f"records: {len(part.records)} records; the limit is {RECORDS_PER_PART} in a call")
        records, reservation = [], _part_of_rules("reservation", part.reservation, Reservation)
        if saved := _part_of_rules("identity", part.identity, Identity):
            check_ranges(saved)
        for number, record in enumerate(part.records, start=1):
            records.append(_checked(*record))
            if number % _RECORDS_PER_STEP == 0:
                await asyncio.sleep(0)
        end, failures = part.first + len(records), 0
        while failures < _TRIES:
            seen = await self._look()
            if not seen.rules.restoring and seen.rules.restored == part.backup:
                await self._shards.reload()
                return LedgerProgress(end, ended=True)
            restoring = _own(seen.rules, part.backup)
            if part.first > restoring.written or end > restoring.total:
                raise InUse(f"the restore has written {restoring.written} of {restoring.total} records; run it again")
            if restoring.written == restoring.total:
                rules = structs.replace(seen.rules, identity=restored_identity(saved, part.backup, self._world))
                failures += not await self._commit(seen, _ended(rules, part.backup, reservation))
            elif restoring.written < end:
                failures += not await self._write_step(seen, restoring, records[restoring.written - part.first :])
            else:
                return LedgerProgress(restoring.written, ended=False)
        raise Unavailable("the store kept refusing the restore's transactions")

    async def abandon(self) -> LedgerProgress:
        """Remove some of what an unfinished restore wrote, and end it once nothing is left. Touches nothing else."""
        seen = await self._look()
        restoring = seen.rules.restoring
        if restoring is None:
            return LedgerProgress(0, ended=True)
        # A step lands only if no one else has moved the rules, so nothing can have been written behind the walk.
        rules, removed = _with(seen.rules, structs.replace(restoring, abandoned=True)), 0
        async for ops in self._removals():
            entry = entry_for((op.path for op in ops), {}, removed=True)
            if removed >= RECORDS_PER_PART or not await self._commit(seen, rules, ops, entry):
                return LedgerProgress(removed, ended=False)
            seen = replace(seen, version=seen.version + 1)
            removed += len(ops)
        if ended := await self._commit(seen, _ended(seen.rules, "", None)):
            await self._shards.reload()
        return LedgerProgress(removed, ended)

    async def _write_step(self, seen: _Seen, restoring: Restoring, records: Sequence[_Write]) -> bool:
        step: list[_Write] = []
        size, rules, states = 0, seen.rules, {}
        for write in records[:_RECORDS_PER_STEP]:
            size += len(write.data)
            if step and size > _BYTES_PER_STEP:
                break
            step.append(write)
            if request := write.needs_leader:
                rules = rules.expecting(request.spec)
                if request.state != PLACED:
                    states[write.path] = request.state
        paths = [write.path for write in step]
        nodes = zip(step, await self._store.read(paths), strict=True)
        ops = [put_or_create(write.path, write.data, node.version if node else None) for write, node in nodes]
        advanced = structs.replace(restoring, written=restoring.written + len(step))
        return await self._commit(seen, _with(rules, advanced), ops, entry_for(paths, states))

    async def _removals(self) -> AsyncIterator[list[Op]]:
        """The steps of an abandonment. Tombstones stay: the journal still names them for the garbage collector."""
        ops: list[Op] = []
        size = 0
        for kind in reversed(KINDS):
            async for nodes in walk(self._store, [kind]):
                for path, node in nodes:
                    if node.data == TOMBSTONE:
                        continue
                    if kind.unused is None:
                        ops.append(Delete(path, node.version))
                    elif (unused := kind.unused(record := codec.decode(node.data, kind.record))) != record:
                        ops.append(Put(path, codec.encode(unused), node.version))
                        size += len(node.data)
                    if len(ops) == _RECORDS_PER_STEP or size > _BYTES_PER_STEP:
                        yield ops
                        ops, size = [], 0
        if ops:
            yield ops

    async def _fences(self, ring: RingRecord) -> list[Op]:
        """Checks that fail once any member has written, since each write moves its writer's fence."""
        paths = [fence_path(member) for member in ring.members]
        nodes = zip(paths, await self._store.read(paths), strict=True)
        return [Check(path, node.version) for path, node in nodes if node]

    async def _require_empty(self, same_file: bool) -> None:
        for kind in (HOSTS, REQUESTS):
            async for nodes in walk(self._store, [kind]):
                if path := next((path for path, node in nodes if node.data != TOMBSTONE), None):
                    done = " An earlier restore of this very file was completed here." if same_file else ""
                    raise InUse(
                        f"a restore needs a cluster without hosts or requests, and this one has the {kind.noun} "
                        f"{name_at(path)}. Nothing was written.{done}"
                    )

    async def _look(self) -> _Seen:
        await self._store.sync()
        return _Seen(*await read_rules(self._store), *await read_ring(self._store))

    async def _commit(self, seen: _Seen, rules: Rules, ops: Sequence[Op] = (), entry: Entry | None = None) -> bool:
        """After an unknown outcome the caller looks again; whichever copy of the step lands first voids the other."""
        tail = [journal.append(seen.epoch, codec.encode(entry))] if entry and entry.names() else []
        guards: list[Op] = [Put(RULES, codec.encode(rules), seen.version), Check(RING, seen.epoch)]
        return isinstance(await self._store.commit([*guards, *ops, *tail]), Committed)


def _own(rules: Rules, backup: str) -> Restoring:
    restoring = rules.restoring
    if restoring is None:
        raise InUse("no restore of this file is under way; it may have been abandoned. Run it again")
    if restoring.abandoned:
        raise InUse("an earlier restore is being abandoned; finish that with `ringyard restore --abandon`")
    if restoring.backup != backup:
        raise InUse(
            f"the cluster holds an unfinished restore of another file, with the checksum {restoring.backup}; "
            f"restore that file again, or {_WAY_OUT}"
        )
    return restoring


def _with(rules: Rules, restoring: Restoring) -> Rules:
    return structs.replace(rules, restoring=restoring)


def _ended(rules: Rules, restored: str, reservation: Reservation | None) -> Rules:
    """Every write that was prepared before the restore is void, and every replica reads its hosts and config again."""
    counts = {field: getattr(rules, field) + 1 for field in ("sweep", "restores", "config")}
    # Without the reservation, calls that have waited for this moment would take the room before the queue has looked.
    kept = reservation if rules.needs_leader else None
    return structs.replace(rules, restoring=None, restored=restored, reservation=kept, **counts)


def _checked(noun: str, name: str, data: bytes) -> _Write:
    """Raises unless every replica will be able to load the record."""
    kind, what = BY_NOUN.get(noun), f"records: the {shown(noun)} record {shown(name)}"
    if kind is None or not _NODE_NAME.fullmatch(name):
        raise Invalid(f"{what} is of no known kind, or has no valid name")
    if len(data) > STORED_BYTES:
        raise TooLarge(f"{what} has {len(data)} bytes; the limit is {STORED_BYTES}")
    try:
        record, path = codec.decode(data, kind.record), kind.path(name)
    except (FormatTooNew, *codec.DECODE_ERRORS) as error:
        raise Invalid(f"{what} cannot be read: {shown(str(error))}") from None
    if kind.name_of and kind.name_of(record) != name:
        raise Invalid(f"{what} names {shown(kind.name_of(record))}")
    if isinstance(record, ConfigItem):
        try:
            check_document(record)
        except Invalid as error:
            raise Invalid(f"{what}: {error.detail}") from None
    needs_leader = isinstance(record, RequestRecord) and (record.spec.needs_leader or record.state != PLACED)
    return _Write(path, data, record if needs_leader else None)


def _part_of_rules(field: str, data: bytes, kind: type[T]) -> T | None:
    if len(data) > STORED_BYTES:
        raise TooLarge(f"{field}: {len(data)} bytes; the limit is {STORED_BYTES}")
    try:
        return codec.decode(data, kind) if data else None
    except (FormatTooNew, *codec.DECODE_ERRORS) as error:
        raise Invalid(f"{field}: it cannot be read: {shown(str(error))}") from None


class Backups:
    def __init__(self, context: Context) -> None:
        shards = Shards(context)
        self.exports = Exports(context, shards)
        self.restores = Restores(context, shards)
