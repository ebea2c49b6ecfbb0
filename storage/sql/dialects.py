"""Everything in which SQLite, PostgreSQL and MariaDB/MySQL differ."""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from sqlalchemy import ClauseElement, Double, TableClause, bindparam
from sqlalchemy.engine import URL
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.functions import FunctionElement

# How long to wait for a connection or a lock before calling the database unavailable.
WAIT_SECONDS = 5
# A server ends a transaction whose client is silent for this long, so that a frozen process
# cannot block its peers.
FROZEN_SECONDS = 4


@dataclass(frozen=True, kw_only=True)
class SessionRules:
    """How to talk to the server at the other end of one connection."""

    begin_write: str
    begin_read: str | None = None
    """For where a read needs a setting that only a transaction can hold."""
    max_statement_bytes: int | None = None


class Backend:
    name: str
    paramstyle = "pyformat"
    clock: str
    """Seconds since 1970 by the database's own clock, whatever any time zone says."""
    lock_schema: Sequence[str]
    unlock_schema: Sequence[str] = ("COMMIT",)

    def connect_args(self, url: URL) -> dict[str, Any]:
        raise NotImplementedError

    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        """Set or read each of the server's settings that we rely on."""
        raise NotImplementedError

    def is_pooled(self, connection: Any, cursor: Any) -> bool:
        """Whether each transaction may run in another session, which other clients use too."""
        return False

    def is_locked(self, error: Exception) -> bool:
        raise NotImplementedError

    def is_down(self, error: Exception) -> bool:
        raise NotImplementedError

    def upsert(self, table: TableClause, keys: Sequence[str], rest: Sequence[str]) -> ClauseElement:
        insert = import_module(f"sqlalchemy.dialects.{self.name}").insert(table)
        insert = insert.values({name: bindparam(name) for name in (*keys, *rest)})
        statement: ClauseElement = self._on_conflict(insert, keys, rest)
        return statement

    def _on_conflict(self, insert: Any, keys: Sequence[str], rest: Sequence[str]) -> Any:
        changes = {name: insert.excluded[name] for name in rest}
        return insert.on_conflict_do_update(index_elements=keys, set_=changes)


class SQLite(Backend):
    name = "sqlite"
    paramstyle = "named"
    # A transaction that reads first and writes later fails at once if another has written since.
    _begin = "BEGIN IMMEDIATE"
    lock_schema = (_begin,)
    clock = "((julianday('now') - 2440587.5) * 86400.0)"

    def connect_args(self, url: URL) -> dict[str, Any]:
        return {"timeout": WAIT_SECONDS, "check_same_thread": False}

    def set_up_session(self, connection: Any, cursor: Any) -> SessionRules:
        if cursor.execute("PRAGMA journal_mode").fetchone()[0] == "wal":
            cursor.execute("PRAGMA synchronous = NORMAL")
        return SessionRules(begin_write=self._begin)

    def is_locked(self, error: Exception) -> bool:
        codes = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED, sqlite3.SQLITE_PROTOCOL)
        return self._code(error) in codes

    def is_down(self, error: Exception) -> bool:
        codes = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
        return self._code(error) in codes

    def _code(self, error: Exception) -> int:
        return getattr(error, "sqlite_errorcode", 0) & 0xFF


class PostgreSQL(Backend):
    name = "postgresql"
    clock = "CAST(EXTRACT(EPOCH FROM clock_timestamp()) AS DOUBLE PRECISION)"
    lock_schema = ("BEGIN", "SELECT pg_advisory_xact_lock(2036429412)")  # "yard" in ASCII

    def connect_args(self, url: URL) -> dict[str, Any]:
        defaults = {
            "application_name": "trialyard",
            "client_encoding": "utf8",  # Otherwise a SQL_ASCII database answers in bytes.
            "connect_timeout": WAIT_SECONDS,
            "tcp_user_timeout": 2000 * WAIT_SECONDS,
            "keepalives_idle": WAIT_SECONDS,
            "keepalives_interval": 1,
        }
        chosen = {key: value for key, value in defaults.items() if key not in url.query}
        # Until we know that no pooler hands our prepared statements to other clients.
        return chosen | ({"prepare_threshold": None} if url.get_driver_name() == "psycopg" else {})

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
        return SessionRules(begin_write=begin)

    def is_pooled(self, connection: Any, cursor: Any) -> bool:
        """A pooler such as PgBouncer makes up the process id that it tells its clients."""
        cursor.execute("SELECT pg_backend_pid()")
        return bool(cursor.fetchone()[0] != connection.info.backend_pid)

    def is_locked(self, error: Exception) -> bool:
        return self._state(error) in ("55P03", "40001", "40P01", "25P03")

    def is_down(self, error: Exception) -> bool:
        if state := self._state(error):
            # Connection, resources, shutdown, I/O; and a standby that is not promoted yet.
            return state.startswith(("08", "53", "57", "58", "25006"))
        return type(error).__name__ in ("OperationalError", "InterfaceError", "ConnectionTimeout")

    def _state(self, error: Exception) -> str:
        return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


class MySQL(Backend):
    name = "mysql"
    clock = "(UNIX_TIMESTAMP(NOW(6)) * 1e0)"
    # Changes of schema are not transactional here, so a named lock keeps the others waiting.
    lock_schema = ("DO GET_LOCK(LEFT(CONCAT('trialyard.', DATABASE()), 64), 25)",)
    unlock_schema = ("DO RELEASE_LOCK(LEFT(CONCAT('trialyard.', DATABASE()), 64))",)

    def connect_args(self, url: URL) -> dict[str, Any]:
        defaults = {
            "charset": "utf8mb4",
            # Without strict mode, which Amazon RDS turns off, a long value is cut silently.
            "sql_mode": "STRICT_ALL_TABLES",
            "connect_timeout": WAIT_SECONDS,
            "read_timeout": 30,
            "write_timeout": 30,
        }
        return {key: value for key, value in defaults.items() if key not in url.query}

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
        return SessionRules(begin_write="BEGIN", max_statement_bytes=int(max_packet))

    def is_locked(self, error: Exception) -> bool:
        return self._code(error) in (1205, 1213)

    def is_down(self, error: Exception) -> bool:
        full, stopping = (1021, 1114), (1053, 1317, 1927, 4031)
        failing_over = (1047, 1290, 1792, 1836)  # A Galera node is not ready; read-only.
        network = (0, 1158, 1159, 1160, 1161, 2002, 2003, 2006, 2013, 2055)
        return self._code(error) in (*full, *stopping, *failing_over, *network)

    def _code(self, error: Exception) -> int | None:
        with suppress(IndexError, TypeError, ValueError):
            return int(error.args[0])
        return None

    def _on_conflict(self, insert: Any, keys: Sequence[str], rest: Sequence[str]) -> Any:
        return insert.on_duplicate_key_update({name: insert.inserted[name] for name in rest})


BACKENDS = {"sqlite": SQLite(), "postgresql": PostgreSQL(), "mysql": MySQL()}


class Now(FunctionElement[float]):
    """The database's clock, in a statement."""

    type = Double()
    inherit_cache = True


@compiles(Now)
def _compile_now(element: Now, compiler: SQLCompiler, **options: Any) -> str:
    return BACKENDS[compiler.dialect.name].clock
