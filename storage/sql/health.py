"""Questions that ``doctor`` asks a database server. None of them changes anything."""

import re
import timeit

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from . import tables
from .connection import Database, Session
from .dialects import PostgreSQL

_FREE_ON_POSTGRESQL = """
SELECT LEAST(
    current_setting('max_connections')::int - (SELECT sum(numbackends) FROM pg_stat_database)
        - CASE WHEN rolsuper THEN 0 ELSE current_setting('superuser_reserved_connections')::int END,
    CASE WHEN rolconnlimit >= 0 AND NOT rolsuper THEN
        rolconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname) END,
    CASE WHEN datconnlimit >= 0 AND NOT rolsuper THEN
        datconnlimit - (SELECT numbackends FROM pg_stat_database WHERE datid = d.oid) END)
FROM pg_roles, pg_database d WHERE rolname = session_user AND datname = current_database()
"""
_LIMITS_ON_MYSQL = """
SELECT @@max_connections, @@max_user_connections, COUNT(*) FROM information_schema.processlist
WHERE user = SUBSTRING_INDEX(USER(), '@', 1)
"""
_SEQUENCE_DENIED = """
SELECT min(relname::text) FROM pg_class WHERE relname ~ '^(stud|trial).*_seq$'
AND CASE WHEN relkind = 'S' THEN pg_table_is_visible(oid)
    AND NOT has_sequence_privilege(oid, 'USAGE, UPDATE') END
"""
# PostgreSQL gives the maker of a table every privilege on it, and MySQL none.
_FIRST_RUN_ON_MYSQL = (
    "INSERT INTO yard_absent SELECT * FROM yard_absent",
    "UPDATE yard_absent SET a = 1 WHERE 1 = 0",
    "DELETE FROM yard_absent WHERE 1 = 0",
    "CREATE INDEX a ON yard_absent (a)",
    "CREATE TABLE yard_version (a INT, a INT, FOREIGN KEY (a) REFERENCES studies (study_id))",
)
_AS_MEANT = re.compile(r"duplicate column|more than once|already exists|doesn't exist", re.I)


def round_trip_seconds(session: Session) -> float:
    """The best of three, since a busy client would otherwise be taken for a distant server."""
    return min(timeit.repeat(session.now, number=1, repeat=3))


def free_connections(database: Database, session: Session) -> int | None:
    """A server's, beside this one. ``None`` behind a pooler, where it can't be told."""
    if database.backend.name == "postgresql":
        is_pooled = PostgreSQL.is_pooled(session.connection, session.cursor)
        return None if is_pooled else max(int(session.value(_FREE_ON_POSTGRESQL)), 0)
    limit, own_limit, own = session.all(_LIMITS_ON_MYSQL)[0]
    session.cursor.execute("SHOW GLOBAL STATUS LIKE 'Threads_connected'")
    free = limit - int(session.cursor.fetchone()[1])
    return max(int(min(free, own_limit - own) if own_limit else free), 0)


def try_privileges(connection: Connection, *, is_ready: bool) -> None:
    """Raises the error that a study would meet.

    A server checks the privilege first. So statements that match no row, name a column twice
    or name no table show whether we have it.
    """
    names = set(inspect(connection).get_table_names())
    for name in (*tables.OPTUNA_TABLES, *tables.metadata.tables):
        if name in names:
            column = tables.key_of(name)[0]
            connection.exec_driver_sql(f"INSERT INTO {name} SELECT * FROM {name} WHERE 1 = 0")
            connection.exec_driver_sql(f"UPDATE {name} SET {column} = {column} WHERE 1 = 0")
            connection.exec_driver_sql(f"DELETE FROM {name} WHERE 1 = 0")
    has_sequences = connection.dialect.name == "postgresql"
    if has_sequences and (sequence := connection.exec_driver_sql(_SEQUENCE_DENIED).scalar()):
        connection.exec_driver_sql(f"SELECT currval('\"{sequence}\"')")
    if not is_ready:
        _fails_only_as_meant(connection, "CREATE TABLE yard_version (a INT, a INT)")
        for statement in _FIRST_RUN_ON_MYSQL if connection.dialect.name == "mysql" else ():
            _fails_only_as_meant(connection, statement)
        if "trials" in names:
            _fails_only_as_meant(connection, "ALTER TABLE trials ADD COLUMN number INT")


def _fails_only_as_meant(connection: Connection, statement: str) -> None:
    try:
        connection.exec_driver_sql(statement)
    except DBAPIError as error:
        if not _AS_MEANT.search(str(error.orig)):
            raise
