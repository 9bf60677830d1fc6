"""The history's database: its writes and its queries. Every method blocks, and is one transaction.

Invariant: a batch lands together with the progress that follows it, and only on the progress that it was read from.
So each entry of the journal is recorded once, however many replicas try, and whatever became of an earlier attempt.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
import sqlalchemy as sql
from sqlalchemy import Connection, Select, func, select

from coordinator.history.engine import ROWS, Engine, parse_url
from coordinator.history.messages import Batch, Coverage, Gap, HeldTotals, Progress, Query, TimelinePage
from coordinator.history.schema import GAPS, HOSTS, LIVE, META, REQUESTS, USAGE
from coordinator.history.timeline import MICROSECONDS, Fold, Timeline
from scheduler.plan.transitions import ReasonChange

_ROWS_PER_STATEMENT = 5_000
_MOST_GAPS_SHOWN = 100
_PRUNED = "it is older than the retention"

_ENCODER = msgspec.json.Encoder()
_TIMELINES = msgspec.json.Decoder(list[Timeline])
_AMOUNTS = msgspec.json.Decoder(dict[str, int])


class HistoryDatabase:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._inserts = {}
        for table in (LIVE, REQUESTS, HOSTS, USAGE):
            columns = [column for column in table.columns if column is not USAGE.c.number]
            self._inserts[table] = sql.insert(table).from_select(columns, engine.rows(*columns))
        self._lookups, self._deletes = {}, {}
        for table in (LIVE, REQUESTS):
            named = table.c.uid.in_(engine.rows(table.c.uid))
            self._lookups[table] = _joined(select(table.c.timeline).where(named))
            self._deletes[table] = sql.delete(table).where(named)
        key = HOSTS.c.host, HOSTS.c.ended_at, HOSTS.c.uid
        self._deletes[HOSTS] = sql.delete(HOSTS).where(sql.tuple_(*key).in_(engine.rows(*key)))

    @classmethod
    def at(cls, url: str) -> "HistoryDatabase":
        """Raises `Invalid`, and does not connect."""
        return cls(Engine(parse_url(url)))

    @classmethod
    def in_memory(cls) -> "HistoryDatabase":
        """For a simulation, which has one thread."""
        return cls(Engine(sql.URL.create("sqlite")))

    def close(self) -> None:
        self._engine.close()

    def progress(self) -> Progress | None:
        with self._engine.transaction(writes=False) as connection:
            return _progress(connection.execute(select(META.c.progress)).scalar_one())

    def record(self, batch: Batch) -> bool:
        """False, with nothing written, if the progress has moved since the batch was read."""
        progress = batch.progress
        advance = sql.update(META).where(META.c.serial == progress.serial - 1)
        with self._engine.transaction(writes=True) as connection:
            if not connection.execute(advance.values(serial=progress.serial, progress=_json(progress))).rowcount:
                return False
            self._fold(connection, batch)
            if batch.gap and batch.gap.until is not None:
                _add_gap(connection, batch.gap)
        return True

    def prune(self, before: int) -> bool:
        """Delete some of what ended before that time. Returns whether there may be more."""
        old_requests = select(REQUESTS.c.timeline).where(REQUESTS.c.ended_at < before).order_by(REQUESTS.c.ended_at)
        old_usage = select(USAGE.c.number).where(USAGE.c.until < before).limit(_ROWS_PER_STATEMENT)
        with self._engine.transaction(writes=True) as connection:
            connection.execute(select(META.c.serial).with_for_update())
            timelines = _timelines(connection, _joined(old_requests.limit(_ROWS_PER_STATEMENT)))
            self._delete_ended(connection, timelines)
            spans = connection.execute(sql.delete(USAGE).where(USAGE.c.number.in_(old_usage))).rowcount
            gaps = connection.execute(sql.delete(GAPS).where(GAPS.c.until < before)).rowcount
            if timelines or spans or gaps:
                connection.execute(sql.update(META).where(META.c.pruned_until < before).values(pruned_until=before))
        return _ROWS_PER_STATEMENT in (len(timelines), spans)

    def page(self, query: Query, after: tuple[int, str] | None, limit: int) -> TimelinePage:
        """Newest first. `after` is the end and the uid of the last request of the page before."""
        with self._engine.transaction(writes=False) as connection:
            timelines = _timelines(connection, _joined(_page_query(query, after, limit)))
            timelines.sort(key=lambda timeline: (timeline.since, timeline.uid), reverse=True)
            return TimelinePage(timelines, _coverage(connection, query))

    def accounts(self, query: Query) -> HeldTotals:
        """Work that still runs counts as far as the journal has been recorded."""
        held: dict[str, dict[str, float]] = {}
        with self._engine.transaction(writes=False) as connection:
            coverage = _coverage(connection, query)
            known = coverage.progress
            now = (known.gap.since if known.gap else known.recorded_until) if known else 0
            for table, end in ((USAGE, USAGE.c.until), (LIVE, sql.literal(now, sql.BigInteger))):
                for tenant, resources, duration in connection.execute(_usage_query(table, end, query)):
                    for resource, amount in _AMOUNTS.decode(resources).items():
                        own = held.setdefault(tenant, {})
                        own[resource] = own.get(resource, 0.0) + amount * duration / MICROSECONDS
        return HeldTotals(held, coverage)

    def _fold(self, connection: Connection, batch: Batch) -> None:
        """Take out the timelines that the batch concerns, and put them back as it leaves them."""
        changed, waiting = set[str](), set[str]()
        for change in batch.changes:
            if isinstance(change, ReasonChange):
                waiting.update(change.uids)
            else:
                changed.add(change.uid)
        # A request that the journal names is newer there than in the copy of the ledger.
        compared = set[str]()
        if batch.stored is not None:
            compared = {*batch.stored, *connection.execute(select(LIVE.c.uid)).scalars()} - changed
        live = self._find(connection, LIVE, changed | waiting | compared)
        # A restore can bring back a request that had ended. It stays one request.
        ended = self._find(connection, REQUESTS, (changed | compared) - {each.uid for each in live})
        self._execute(connection, self._deletes[LIVE], [(each.uid,) for each in live])
        self._delete_ended(connection, ended)

        fold = Fold([*live, *ended], batch.gap.since if batch.gap else None)
        for change in batch.changes:
            fold.apply(change)
        fold.reconcile(batch.stored or {}, sorted(compared), batch.progress.recorded_until)

        rows: dict[sql.Table, list[tuple[object, ...]]] = {LIVE: [], REQUESTS: [], HOSTS: []}
        for each in fold.timelines.values():
            if each.ended:
                rows[REQUESTS].append((each.uid, each.tenant, each.id, each.since, _json(each)))
                rows[HOSTS] += [(host, each.since, each.uid, each.tenant) for host in each.hosts]
            else:
                rows[LIVE].append((each.uid, each.tenant, _json(each.holds), each.since, _json(each)))
        rows[USAGE] = [(each.tenant, _json(each.resources), each.since, each.until) for each in fold.usage]
        for table, values in rows.items():
            self._execute(connection, self._inserts[table], values)

    def _find(self, connection: Connection, table: sql.Table, uids: Iterable[str]) -> list[Timeline]:
        parts = _in_parts([(uid,) for uid in uids])
        return [each for part in parts for each in _timelines(connection, self._lookups[table], part)]

    def _delete_ended(self, connection: Connection, timelines: Sequence[Timeline]) -> None:
        self._execute(connection, self._deletes[REQUESTS], [(each.uid,) for each in timelines])
        keys = [(host, each.since, each.uid) for each in timelines for host in each.hosts]
        self._execute(connection, self._deletes[HOSTS], keys)

    def _execute(self, connection: Connection, statement: sql.Executable, rows: Sequence[object]) -> None:
        for part in _in_parts(rows):
            connection.execute(statement, part)


def _json(value: object) -> str:
    return _ENCODER.encode(value).decode()


def _in_parts(rows: Sequence[object]) -> Iterable[dict[str, str]]:
    return ({ROWS: _json(rows[at : at + _ROWS_PER_STATEMENT])} for at in range(0, len(rows), _ROWS_PER_STATEMENT))


def _joined(timelines: Select[Any]) -> Select[Any]:
    """As one value, in any order, for the reason that `Engine.rows` gives."""
    return select(func.aggregate_strings(timelines.subquery().c.timeline, ","))


def _timelines(connection: Connection, joined: Select[Any], part: dict[str, str] | None = None) -> list[Timeline]:
    return _TIMELINES.decode(f"[{connection.execute(joined, part).scalar() or ''}]")


def _progress(text: str | None) -> Progress | None:
    return msgspec.json.decode(text, type=Progress) if text else None


def _page_query(query: Query, after: tuple[int, str] | None, limit: int) -> Select[Any]:
    """It walks one index backwards from the cursor, so a page costs the same however long the history is."""
    index = HOSTS if query.host and not query.id else REQUESTS
    order = index.c.ended_at, index.c.uid
    statement = select(REQUESTS.c.timeline).where(index.c.ended_at >= query.since)
    if after and after[0] < query.until:
        statement = statement.where(sql.tuple_(*order) < sql.tuple_(sql.literal(after[0], sql.BigInteger), after[1]))
    else:
        statement = statement.where(index.c.ended_at < query.until)
    if query.tenant:
        # As an expression it has no index, so that of the id is used.
        statement = statement.where((index.c.tenant + "" if query.id else index.c.tenant) == query.tenant)
    if query.id:
        statement = statement.where(REQUESTS.c.id == query.id)
    if query.host:
        there = HOSTS.c.host == query.host, HOSTS.c.uid == REQUESTS.c.uid
        if index is HOSTS:
            statement = statement.where(*there)
        else:
            statement = statement.where(sql.exists().where(*there, HOSTS.c.ended_at == REQUESTS.c.ended_at))
    return statement.order_by(*(column.desc() for column in order)).limit(limit)


def _usage_query(table: sql.Table, end: sql.ColumnElement[int], query: Query) -> Select[str, str, float]:
    """For each tenant and each set of amounts, how long it was held within the span."""
    since, until = (sql.literal(each, sql.BigInteger) for each in (query.since, query.until))
    first = sql.case((table.c.since > since, table.c.since), else_=since)
    last = sql.case((end < until, end), else_=until)
    statement = select(table.c.tenant, table.c.resources, func.sum(sql.cast(last - first, sql.Double)))
    if query.tenant:
        statement = statement.where(table.c.tenant == query.tenant)
    return statement.where(end > since, last > first).group_by(table.c.tenant, table.c.resources)


def _add_gap(connection: Connection, gap: Gap) -> None:
    """One that goes on from the last, for the same cause, extends it."""
    extend = sql.update(GAPS).where(GAPS.c.until >= gap.since, GAPS.c.since <= gap.since, GAPS.c.cause == gap.cause)
    if not connection.execute(extend.values(until=gap.until)).rowcount:
        connection.execute(sql.insert(GAPS).values(since=gap.since, until=gap.until, cause=gap.cause))


def _coverage(connection: Connection, query: Query) -> Coverage:
    text, pruned_until = connection.execute(select(META.c.progress, META.c.pruned_until)).one()
    progress = _progress(text)
    closed = select(GAPS).where(GAPS.c.until > query.since, GAPS.c.since < query.until).order_by(GAPS.c.since.desc())
    gaps = [Gap(*row) for row in connection.execute(closed.limit(_MOST_GAPS_SHOWN))]
    if progress and progress.gap and progress.gap.since < query.until:
        gaps.insert(0, progress.gap)
    if pruned_until > query.since:
        gaps.append(Gap(0, pruned_until, _PRUNED))
    return Coverage(progress, gaps)
