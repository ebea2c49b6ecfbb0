"""One connection and its transactions.

SQLAlchemy opens the connection, and statements then go straight to the driver: for statements as
small as ours, its own execution costs more than running them. See ``dialects`` for their SQL.
"""

import atexit
import os
import random
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from weakref import WeakSet

from sqlalchemy import create_engine
from sqlalchemy.engine import URL, Dialect
from sqlalchemy.exc import DBAPIError
from sqlalchemy.pool import NullPool

from ..errors import AccessDenied, DatabaseGone, StorageError, Unavailable
from .advice import translate
from .dialects import BACKENDS, spell, spell_upsert
from .sqlite_files import connect_read_only, is_read_only
from .url import remember_secrets, sqlite_file

T = TypeVar("T")
Row = tuple[Any, ...]

# Closing a connection that was inherited through a fork would close it for the parent too.
_inherited: list[object] = []


def check_size(values: Iterable[object], limit: int | None) -> None:
    """MySQL answers a statement over its limit by hanging up, which would look like an outage."""
    for value in values if limit else ():
        if limit and isinstance(value, str) and len(value) > limit // 8:
            size = len(value.encode(errors="replace")) + sum(map(value.count, "\"'\\")) + 4096
            if size > limit:
                raise StorageError(
                    f"A value of {size / 1e6:.1f} MB is over the database's max_allowed_packet of "
                    f"{limit / 1e6:.1f} MB. Save it in a file, or raise that limit."
                )


class Session:
    """Runs statements on an open connection."""

    def __init__(self, connection: Any, dialect: Dialect, views: str) -> None:
        self.connection, self.cursor = connection, connection.cursor()
        self._dialect, self._backend, self._views = dialect, BACKENDS[dialect.name], views
        self.rules = self._backend.set_up_session(connection, self.cursor)
        self.in_transaction = False

    def run(self, sql: str, /, **values: Any) -> int:
        """Returns the number of rows matched."""
        check_size(values.values(), self.rules.max_statement_bytes)
        self.cursor.execute(self._views + spell(self._backend, sql), values)
        return int(self.cursor.rowcount)

    def all(self, sql: str, /, **values: Any) -> list[Row]:
        self.run(sql, **values)
        return list(self.cursor.fetchall())

    def records(self, sql: str, /, **values: Any) -> list[dict[str, Any]]:
        """Each row by its columns' names."""
        rows = self.all(sql, **values)
        names = [column[0] for column in self.cursor.description]
        return [dict(zip(names, row, strict=True)) for row in rows]

    def first(self, sql: str, /, **values: Any) -> Row | None:
        return next(iter(self.all(sql, **values)), None)

    def value(self, sql: str, /, **values: Any) -> Any:
        """The first row's first column, or ``None`` if there is no row."""
        return (self.first(sql, **values) or [None])[0]

    def among(self, sql: str, ids: Collection[int]) -> list[Row]:
        """For a statement with ``IN IDS``. An order holds among each 500 ids."""
        words, rows = [str(int(id_)) for id_ in ids], []
        for start in range(0, len(words), 500):
            chunk = ",".join(words[start : start + 500])
            self.cursor.execute(spell(self._backend, sql).replace("IDS", f"({chunk})"), {})
            rows += self.cursor.fetchall()
        return rows

    def upsert(
        self, table: str, rows: Iterable[Mapping[str, Any]] = ({},), /, **shared: Any
    ) -> None:
        """Insert each row, with the ``shared`` columns too, or change the one that has its key."""
        if not (batch := [{**shared, **row} for row in rows]):
            return
        for row in batch:
            check_size(row.values(), self.rules.max_statement_bytes)
        sql = spell_upsert(self._dialect, table, tuple(batch[0]))
        if len(batch) == 1:
            self.cursor.execute(sql, batch[0])
        else:
            self.cursor.executemany(sql, batch)

    def now(self) -> float:
        return float(self.value("SELECT CLOCK"))


class Database:
    """Threads take turns on the one connection, which is opened again when it has broken."""

    def __init__(self, url: URL, *, read_only: bool = False) -> None:
        if url.get_backend_name() == "sqlite" and sqlite_file(url) is None:
            raise StorageError(
                "An SQLite database in memory cannot be shared. Name a file: sqlite:///studies.db."
            )
        self.url = url
        remember_secrets(url)
        self.backend = BACKENDS[url.get_backend_name()]
        self.write_denial: str | None = None
        """Why its tables could not be brought up to date. It can then only be read."""
        self.missing_table_views = ""
        """A ``WITH`` clause for every statement. See the function of this name in schema.py."""
        self.max_statement_bytes: int | None = None
        """As of the last connection."""
        options: dict[str, Any] = {"connect_args": self.backend.connect_args(url)}
        self._file = file = sqlite_file(url)
        self._inode: int | None = None
        self._keeps_connection = not (file and (read_only or is_read_only(file)))
        if file and not self._keeps_connection:
            options = {"creator": partial(connect_read_only, file, **options["connect_args"])}
        try:
            self.engine = create_engine(
                url,
                poolclass=NullPool,
                pool_reset_on_return=None,
                isolation_level="AUTOCOMMIT",
                paramstyle=self.backend.paramstyle,
                **options,
            )
        except (ImportError, TypeError, ValueError) as error:
            raise translate(self.url, error, opening=True) from None
        self._driver_error: type[Exception] = self.engine.dialect.loaded_dbapi.Error
        self._session: Session | None = None
        self._lock = threading.RLock()
        self._pid = os.getpid()
        _databases.add(self)

    def read(self, work: Callable[[Session], T], *, timeout: float = 0.0) -> T:
        """Each statement sees what is committed at its own moment."""
        if self._keeps_connection:
            return self._attempt(work, transaction=False, timeout=timeout)
        with self._lock, nullcontext() if self._session else closing(self):  # Reads may be nested.
            return self._attempt(work, transaction=False, timeout=timeout)

    def write(self, work: Callable[[Session], T], *, timeout: float = 0.0) -> T:
        """One transaction, tried again for ``timeout`` seconds while it surely had no effect."""
        self.check_writable()
        return self._attempt(work, transaction=True, timeout=timeout)

    def check_writable(self) -> None:
        if self.write_denial:
            raise AccessDenied(self.write_denial)

    def close(self) -> None:
        with self._lock:
            session, self._session = self._session, None
            if session is not None:
                with suppress(self._driver_error):
                    session.connection.close()

    def close_if_idle(self) -> None:
        if self._pid == os.getpid() and self._lock.acquire(blocking=False):
            self.close()
            self._lock.release()

    def _attempt(self, work: Callable[[Session], T], *, transaction: bool, timeout: float) -> T:
        if self._pid != os.getpid():
            _inherited.append(self._session)
            self._session, self._lock, self._pid = None, threading.RLock(), os.getpid()
        deadline = time.monotonic() + timeout
        while True:
            with self._lock:
                was_open, committing = self._session is not None, False
                try:
                    if self._file and (transaction or not was_open):
                        self._check_file(self._file)
                    session = self._session or self._connect()
                    begin = session.rules.begin_write if transaction else session.rules.begin_read
                    if begin is None or (session.in_transaction and not transaction):
                        return work(session)
                    result = self._begin_and_do(session, begin, work)
                    committing = transaction
                    session.cursor.execute("COMMIT")
                    return result
                except (self._driver_error, DBAPIError) as error:
                    failure = translate(self.url, error)
                    if committing or isinstance(failure, Unavailable):
                        self.close()
                except (KeyboardInterrupt, SystemExit):
                    self.close()  # It may have fallen between BEGIN and COMMIT.
                    raise
            if not isinstance(failure, Unavailable):
                raise failure
            if committing and not failure.locked:
                failure.unconfirmed = True
                raise failure
            if was_open and not failure.locked:
                continue  # The server may only have dropped an idle connection.
            if time.monotonic() >= deadline:
                raise failure
            time.sleep(_jitter.uniform(0.05, 0.25))

    def _connect(self) -> Session:
        proxy = self.engine.raw_connection()
        proxy.detach()  # The pool would log a traceback whenever it closes a broken connection.
        try:
            session = Session(proxy.dbapi_connection, self.engine.dialect, self.missing_table_views)
        except BaseException:
            with suppress(self._driver_error):
                proxy.dbapi_connection.close()  # type: ignore[union-attr]
            raise
        self._session, self.max_statement_bytes = session, session.rules.max_statement_bytes
        return session

    def _check_file(self, file: Path) -> None:
        """SQLite goes on writing to a file that has been deleted, where nobody can read it."""
        try:
            inode = file.stat().st_ino
        except FileNotFoundError:
            raise DatabaseGone(file) from None
        except OSError:
            return  # SQLite meets the same error, and says more about it.
        # Only an open file is sure to keep its number on every file system.
        if self._session and self._inode not in (None, inode):
            raise DatabaseGone(file)
        self._inode = inode

    def _begin_and_do(self, session: Session, begin: str, work: Callable[[Session], T]) -> T:
        session.cursor.execute(begin)
        session.in_transaction = True
        try:
            return work(session)
        except BaseException:
            try:
                session.cursor.execute("ROLLBACK")
            except self._driver_error:
                self.close()
            raise
        finally:
            session.in_transaction = False


_databases: WeakSet[Database] = WeakSet()


@atexit.register
def _close_all() -> None:
    """Left to the interpreter's teardown, PyMySQL prints a traceback."""
    for database in list(_databases):
        database.close_if_idle()


# Not the global generator: that one belongs to the trial, and is saved with it.
_jitter = random.SystemRandom()
