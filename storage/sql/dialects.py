"""Everything in which SQLite, PostgreSQL and MariaDB/MySQL differ.

Our statements are written once, in the SQL that all three share, with ``:name`` for a value,
double quotes round a reserved word, and ``CLOCK`` for the seconds since 1970 by the database's own
clock, whatever any time zone says. ``spell`` adapts them.
"""

import re
import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from typing import Any, ClassVar

from sqlalchemy import Dialect, bindparam, column, table
from sqlalchemy.engine import URL

from .tables import key_of

# How long to wait for a connection or a lock before calling the database unavailable.
WAIT_SECONDS = 5
# A server ends a transaction whose client is silent for this long, so that a frozen process
# cannot block its peers.
FROZEN_SECONDS = 4


@dataclass(frozen=True)
class SessionRules:
    """How to talk to the server at the other end of one connection."""

    begin_write: str
    begin_read: str | None = None
    """For where a read needs a setting that only a transaction can hold."""
    max_statement_bytes: int | None = None


class Backend(ABC):
    name: str
    paramstyle = "pyformat"
    spellings: ClassVar[Mapping[str, str]]
    connect_defaults: ClassVar[Mapping[str, Any]]
    lock_schema: Sequence[str]
    unlock_schema: Sequence[str] = ("COMMIT",)
    locked_codes: Container[object]
    down_codes: Container[object] = ()

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {key: value for key, value in self.connect_defaults.items() if key not in url.query}

    @abstractmethod
    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        """Set or read each of the server's settings that we rely on."""

    @abstractmethod
    def code_of(self, error: Exception) -> Any: ...

    def is_down(self, error: Exception) -> bool:
        return self.code_of(error) in self.down_codes


class SQLite(Backend):
    name, paramstyle = "sqlite", "named"
    spellings: ClassVar = {"CLOCK": "((julianday('now') - 2440587.5) * 86400.0)", "FOR UPDATE": ""}
    connect_defaults: ClassVar = {"timeout": WAIT_SECONDS, "check_same_thread": False}
    # A transaction that reads first and writes later fails at once if another has written since.
    lock_schema = ("BEGIN IMMEDIATE",)
    locked_codes = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
    down_codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)

    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        if cursor.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            cursor.execute("PRAGMA synchronous = NORMAL")
        return SessionRules("BEGIN IMMEDIATE")

    def code_of(self, error: Exception) -> int:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF


class PostgreSQL(Backend):
    name = "postgresql"
    spellings: ClassVar = {"CLOCK": "EXTRACT(EPOCH FROM clock_timestamp())::float8"}
    connect_defaults: ClassVar = {
        "application_name": "trialyard",
        "client_encoding": "utf8",  # Otherwise a SQL_ASCII database answers in bytes.
        "connect_timeout": WAIT_SECONDS,
        "tcp_user_timeout": 2000 * WAIT_SECONDS,
        "keepalives_idle": WAIT_SECONDS,
        "keepalives_interval": 1,
    }
    lock_schema = ("BEGIN", "SELECT pg_advisory_xact_lock(2036429412)")  # "yard" in ASCII
    locked_codes = ("55P03", "40001", "40P01", "25P03")

    def connect_args(self, url: URL) -> dict[str, Any]:
        # Until we know that no pooler hands our prepared statements to other clients.
        unprepared = {"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {}
        return super().connect_args(url) | unprepared

    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        digits = "SET extra_float_digits = 3"  # With Supabase's 0, doubles lose their last digits.
        settings = (
            f"SET idle_in_transaction_session_timeout = '{FROZEN_SECONDS}s';"
            f"SET lock_timeout = '{WAIT_SECONDS}s';{digits}"
        )
        begin = "BEGIN ISOLATION LEVEL READ COMMITTED"
        if self.is_pooled(connection, cursor):
            cursor.execute("SELECT 0.1::float8 + 0.2::float8")
            is_exact = cursor.fetchone()[0] == 0.1 + 0.2
            return SessionRules(
                begin_write=f"{begin};{settings.replace('SET', 'SET LOCAL')}",
                begin_read=None if is_exact else f"{begin};{digits.replace('SET', 'SET LOCAL')}",
            )
        cursor.execute(settings)
        if hasattr(connection, "prepare_threshold"):
            connection.prepare_threshold = 5  # psycopg's default.
        return SessionRules(begin)

    @staticmethod
    def is_pooled(connection: Any, cursor: Any) -> bool:
        """Whether each transaction may run in another session, which other clients use too.

        A pooler such as PgBouncer makes up the process id that it tells its clients.
        """
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != connection.info.backend_pid)

    def code_of(self, error: Exception) -> str:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""

    def is_down(self, error: Exception) -> bool:
        if state := self.code_of(error):
            # Connection, resources, shutdown, I/O; and a standby that is not promoted yet.
            return state.startswith(("08", "53", "57", "58", "25006"))
        return type(error).__name__ in ("OperationalError", "InterfaceError", "ConnectionTimeout")


class MySQL(Backend):
    name = "mysql"
    spellings: ClassVar = {"CLOCK": "(UNIX_TIMESTAMP(NOW(6)) * 1e0)", '"': "`"}
    connect_defaults: ClassVar = {
        "charset": "utf8mb4",
        # Without strict mode, which Amazon RDS turns off, a long value is cut silently.
        "sql_mode": "STRICT_ALL_TABLES",
        "connect_timeout": WAIT_SECONDS,
        "read_timeout": 30,
        "write_timeout": 30,
    }
    # Changes of schema are not transactional here, so a named lock keeps the others waiting.
    lock_schema = ("DO GET_LOCK(LEFT(CONCAT('trialyard.', DATABASE()), 64), 25)",)
    unlock_schema = ("DO RELEASE_LOCK(LEFT(CONCAT('trialyard.', DATABASE()), 64))",)
    locked_codes = (1205, 1213)
    down_codes = (
        *(1021, 1114),  # Full.
        *(1053, 1317, 1927, 4031),  # Stopping.
        *(1047, 1290, 1792, 1836),  # Failing over: a Galera node is not ready; read-only.
        *(0, 1158, 1159, 1160, 1161, 2002, 2003, 2006, 2013, 2055),  # The network.
    )

    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        cursor.execute("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        cursor.execute("SELECT VERSION(), @@max_allowed_packet")
        version, max_packet = cursor.fetchone()
        # MySQL can only limit all idleness. A connection that it drops is opened again.
        idle = "idle_transaction_timeout" if "MariaDB" in version else "wait_timeout"
        cursor.execute(
            f"SET time_zone = '+00:00', innodb_lock_wait_timeout = {WAIT_SECONDS},"
            f" lock_wait_timeout = {WAIT_SECONDS}, {idle} = {FROZEN_SECONDS}"
        )
        return SessionRules("BEGIN", max_statement_bytes=int(max_packet))

    def code_of(self, error: Exception) -> object:
        return error.args[0] if error.args else None


BACKENDS = {backend.name: backend for backend in (SQLite(), PostgreSQL(), MySQL())}


@cache
def spell(backend: Backend, sql: str) -> str:
    if backend.paramstyle == "pyformat":
        sql = re.sub(r"(?<![\w:]):(\w+)", r"%(\1)s", sql)
    for ours, theirs in backend.spellings.items():
        sql = sql.replace(ours, theirs)
    return sql


@lru_cache(maxsize=256)
def spell_upsert(dialect: Dialect, name: str, columns: tuple[str, ...]) -> str:
    """SQLAlchemy writes this one, since it differs even between versions of MySQL."""
    keys = key_of(name)
    changed = [each for each in columns if each not in keys] or keys
    inserts = import_module(f"sqlalchemy.dialects.{dialect.name}")
    insert = inserts.insert(table(name, *map(column, columns)))
    insert = insert.values({each: bindparam(each) for each in columns})
    if dialect.name == "mysql":
        insert = insert.on_duplicate_key_update({each: insert.inserted[each] for each in changed})
    else:
        new = {each: insert.excluded[each] for each in changed}
        insert = insert.on_conflict_do_update(index_elements=keys, set_=new)
    return str(insert.compile(dialect=dialect))
