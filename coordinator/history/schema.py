"""The tables of the history's database, and their version. Times are microseconds since 1970."""

from sqlalchemy import BigInteger, Column, Connection, Index, Integer, MetaData, Table, Text, insert, inspect, select

from coordinator.history.messages import DatabaseFailed

VERSION = 1
"""Raise it with any change to the tables or to the JSON in them, and upgrade the earlier ones in `prepare`."""

_METADATA = MetaData()

META = Table(
    "history_meta",
    _METADATA,
    Column("version", Integer, primary_key=True, autoincrement=False),
    Column("serial", BigInteger, nullable=False, default=0),
    Column("progress", Text),
    Column("pruned_until", BigInteger, nullable=False, default=0),
)
"""One row."""

LIVE = Table(
    "history_live",
    _METADATA,
    Column("uid", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("resources", Text, nullable=False),
    Column("since", BigInteger, nullable=False),
    Column("timeline", Text, nullable=False),
)
"""Requests that wait or run, with what they have held since their last change."""

REQUESTS = Table(
    "history_requests",
    _METADATA,
    Column("uid", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("id", Text, nullable=False),
    Column("ended_at", BigInteger, nullable=False),
    Column("timeline", Text, nullable=False),
    Index("history_requests_by_time", "ended_at", "uid"),
    Index("history_requests_by_tenant", "tenant", "ended_at", "uid"),
    Index("history_requests_by_id", "id", "ended_at", "uid"),
)
"""Requests that have ended."""

HOSTS = Table(
    "history_hosts",
    _METADATA,
    Column("host", Text, primary_key=True),
    Column("ended_at", BigInteger, primary_key=True),
    Column("uid", Text, primary_key=True),
    Column("tenant", Text, nullable=False),
    sqlite_with_rowid=False,
)
"""The index of `REQUESTS` by host."""

USAGE = Table(
    "history_usage",
    _METADATA,
    Column("number", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("tenant", Text, nullable=False),
    Column("resources", Text, nullable=False),
    Column("since", BigInteger, nullable=False),
    Column("until", BigInteger, nullable=False),
    Index("history_usage_by_time", "until"),
)
"""What a request held, unchanged, for a span that is over."""

GAPS = Table(
    "history_gaps",
    _METADATA,
    Column("since", BigInteger, nullable=False),
    Column("until", BigInteger, nullable=False),
    Column("cause", Text, nullable=False),
)


def prepare(connection: Connection) -> None:
    """Create the tables in a database that lacks them. The caller keeps other replicas out meanwhile."""
    if not inspect(connection).has_table(META.name):
        _METADATA.create_all(connection)
        connection.execute(insert(META).values(version=VERSION))


def require_known(connection: Connection) -> None:
    if (version := connection.execute(select(META.c.version)).scalar_one()) != VERSION:
        raise DatabaseFailed(
            f"it has schema {version}, but this release knows only {VERSION}. Nothing was written. "
            f"Install a release that knows schema {version}"
        )
