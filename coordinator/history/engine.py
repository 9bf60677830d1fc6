"""Connections to SQLite and PostgreSQL, and all that differs between the two."""

import ipaddress
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sql
from sqlalchemy import URL, Connection, Select, StaticPool, event, exc, func

from coordinator.history import schema
from coordinator.history.messages import DatabaseFailed
from scheduler.model.errors import Invalid

ROWS = "rows"
"""The parameter of `Engine.rows`."""

_EXAMPLES = "give postgresql://USER@HOST/DATABASE or sqlite:///FILE"
_SCHEMA_LOCK = int.from_bytes(b"ringyard")
_LOCK_SECONDS = 5
_POSTGRESQL_DEFAULTS = {
    "connect_timeout": "5",
    "tcp_user_timeout": "15000",
    "keepalives_idle": "15",
    "keepalives_interval": "5",
    "client_encoding": "utf8",
    "application_name": "ringyard",
}
# A coordinator that is paused in mid-transaction must not keep its successor out.
_POSTGRESQL_LIMITS = (
    "SELECT set_config('statement_timeout', '60s', true),"
    " set_config('idle_in_transaction_session_timeout', '30s', true)"
)


def parse_url(text: str) -> URL:
    """No error quotes the URL, which may hold a password."""
    try:
        url = sql.make_url(text)
    except (exc.ArgumentError, ValueError):
        raise Invalid(f"--history: this is no database URL; {_EXAMPLES}") from None
    if url.drivername in ("postgresql", "postgres"):
        if "@" in (url.host or ""):
            raise Invalid("--history: write an @ in the user or the password as %40")
        defaults = dict(_POSTGRESQL_DEFAULTS)
        if not os.environ.get("PGSSLMODE") and not _is_local(url):
            defaults["sslmode"] = "verify-full"
        return url.set(drivername="postgresql+psycopg", query=defaults | dict(url.query))
    if url.drivername != "sqlite" or url.host or url.query or url.database in (None, "", ":memory:"):
        raise Invalid(f"--history: {_EXAMPLES}; an absolute path makes four slashes")
    path = Path(url.database or "").expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise Invalid(f"--history: {path} is not a file in a folder that exists; an absolute path makes four slashes")
    return url.set(database=str(path))


def _is_local(url: URL) -> bool:
    host = url.query.get("hostaddr") or url.query.get("host") or url.host or os.environ.get("PGHOST", "")
    if not isinstance(host, str) or "," in host:
        return False
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host in ("", "localhost") or host.startswith("/")


class Engine:
    """It connects only when it is used, so a replica starts while the database is away."""

    def __init__(self, url: URL) -> None:
        self._sqlite = url.drivername == "sqlite"
        self._file = Path(url.database) if self._sqlite and url.database else None
        self._prepared = False
        if self._sqlite:
            pool = None if self._file else StaticPool
            options = {"timeout": _LOCK_SECONDS, "isolation_level": None}
            self._engine = sql.create_engine(url, connect_args=options, poolclass=pool, hide_parameters=True)
            event.listen(self._engine, "connect", _tune_sqlite)
        else:
            self._engine = sql.create_engine(url, pool_pre_ping=True, hide_parameters=True)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, writes: bool) -> Iterator[Connection]:
        """Raises `DatabaseFailed`, after which a write may or may not have landed."""
        try:
            if not self._prepared:
                self._prepare()
            with self._begin(writes) as connection:
                schema.require_known(connection)
                yield connection
        except (exc.DBAPIError, exc.TimeoutError, OSError) as error:
            self._prepared = False
            cause = error.orig if isinstance(error, exc.DBAPIError) else error
            raise DatabaseFailed(str(cause).strip().partition("\n")[0]) from None

    def rows(self, *columns: sql.Column[Any]) -> Select[Any]:
        """The rows that are passed as one JSON array of arrays, in the parameter `ROWS`.

        With a statement for each row, the thread would wait for the event loop to give up the interpreter each time.
        """
        text = sql.bindparam(ROWS, type_=sql.Text)
        array = func.json_each(text) if self._sqlite else func.json_array_elements(sql.cast(text, sql.JSON))
        row = array.table_valued(sql.column("value", sql.JSON)).c.value
        return sql.select(*(sql.cast(row[at].as_string(), column.type) for at, column in enumerate(columns)))

    def _prepare(self) -> None:
        if self._file and not self._file.exists():
            self._file.touch(0o600)
        with self._begin(writes=True) as connection:
            if not self._sqlite:
                connection.execute(sql.select(func.pg_advisory_xact_lock(_SCHEMA_LOCK)))
            schema.prepare(connection)
        self._prepared = True

    @contextmanager
    def _begin(self, writes: bool) -> Iterator[Connection]:
        """A reader sees one moment. Writers exclude each other by the row of `META`, which they write first."""
        with self._engine.connect() as connection:
            if self._sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            else:
                connection.execution_options(isolation_level="READ COMMITTED" if writes else "REPEATABLE READ")
                connection.exec_driver_sql(_POSTGRESQL_LIMITS)
            yield connection
            connection.commit()


def _tune_sqlite(connection: Any, _record: object) -> None:
    """A power cut may cost the last transactions. Their progress goes with them, so they are recorded again."""
    connection.execute("PRAGMA journal_mode = WAL")
    connection.execute("PRAGMA synchronous = NORMAL")
