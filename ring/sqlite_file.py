"""The embedded store's file: create it whole, and tell a damaged one from a sound one."""

import contextlib
import os
import sqlite3
from pathlib import Path

FILE_NAME = "ringyard.sqlite"
REMEDY = "Move its folder aside, start again, and load a backup with `ringyard restore`."

_SMALLEST_PAGE_BYTES = 512
_SCHEMA = """
CREATE TABLE nodes (
    parent TEXT NOT NULL,
    name TEXT NOT NULL,
    data BLOB NOT NULL,
    version INTEGER NOT NULL DEFAULT 0,
    session INTEGER NOT NULL DEFAULT 0,
    next_child INTEGER NOT NULL DEFAULT 0,
    PRIMARY KEY (parent, name)
);
CREATE INDEX ephemeral ON nodes (session) WHERE session != 0;
"""


def create(file: Path) -> None:
    """It gets its name last, so that a failed start leaves nothing that looks like a database cut short."""
    draft = file.with_suffix(".new")
    draft.unlink(missing_ok=True)
    with contextlib.closing(sqlite3.connect(draft)) as sql:
        sql.executescript(_SCHEMA)
    draft.rename(file)


def close_to_others(file: Path) -> None:
    """It holds the link's secret and all that tenants sent. SQLite gives a later log the database's own mode."""
    for each in file.parent.glob(f"{file.name}*"):
        if each.stat().st_uid == os.geteuid():
            each.chmod(0o600)


def damage(file: Path) -> str | None:
    """Why the file cannot be trusted; None if it is sound, or was never made. It changes no data."""
    log = Path(f"{file}-wal")
    has_log = log.exists() and log.stat().st_size > 0
    if not file.exists():
        return f"it is missing, though {log.name} is there" if has_log else None
    size = file.stat().st_size
    if size < _SMALLEST_PAGE_BYTES:  # SQLite would take an empty file for a new database, and delete its log.
        return f"it has been cut to {size} bytes"
    try:
        with contextlib.closing(sqlite3.connect(f"{file.absolute().as_uri()}?mode=ro", uri=True)) as sql:
            (page_bytes,) = sql.execute("PRAGMA page_size").fetchone()
            if size % page_bytes and not has_log:  # SQLite would read the rest of the page as zeros.
                return f"it has been cut to {size:,} bytes"
            if not sql.execute("SELECT 1 FROM sqlite_master WHERE name = 'nodes'").fetchone():
                return "it holds no ledger"
            check_pages(sql)
    except sqlite3.OperationalError:  # Such as a lack of rights or of space, which says nothing about the file.
        raise
    except sqlite3.DatabaseError as error:
        return f"it has been cut short or overwritten ({error})"
    return None


def check_pages(sql: sqlite3.Connection) -> None:
    (verdict,) = sql.execute("PRAGMA quick_check(1)").fetchone()
    if verdict != "ok":
        raise sqlite3.DatabaseError(verdict.splitlines()[-1])
