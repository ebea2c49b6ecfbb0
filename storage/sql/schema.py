"""Opening a database: checking its schema, and creating or migrating it under one lock."""

import time
from collections.abc import Callable, Container
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import optuna
from sqlalchemy import Column, Connection, String, Table, inspect
from sqlalchemy.engine import URL
from sqlalchemy.exc import DBAPIError
from sqlalchemy.schema import CreateColumn

from ..errors import AccessDenied, StorageError, Unavailable
from ..optuna_private import schema_revision, table_models
from . import tables
from .advice import translate
from .connection import Database
from .sqlite_files import check_location, prepare_file
from .tables import OPTUNA_TABLES
from .url import shown, sqlite_file

T = TypeVar("T")

# A server may go on counting a connection for a moment after its client has closed it.
CLOSING_SECONDS = 2.0
OPTUNA_REVISION = "v3.2.0.a"
# Of our tables. A later one only adds columns, each with a default, so that runners of an earlier
# release that are at work in the same database can finish. 2 added `steps` and what follows it.
VERSION = 2

_NARROW_ON_MYSQL = """
SELECT table_name, column_name FROM information_schema.columns WHERE table_schema = DATABASE()
AND column_name IN ('value_json', 'distribution_json') AND data_type = 'text'
"""
_TRIAL_INDEXES = {"yard_trials_state": "study_id, state", "yard_trials_number": "study_id, number"}


def open_database(url: URL) -> Database:
    """Connect, and leave the database ready for use, or untouched if it is not one that we know.

    If its tables may be read but not brought up to date, it is opened for reading alone.
    """
    file = sqlite_file(url)
    journal = prepare_file(file) if file else None
    database = Database(url)
    try:
        inspecting(database, partial(_make_ready, database, journal=journal))
    except AccessDenied as denial:
        _limit_to_reading(database, denial)
    return database


def open_for_reading(url: URL) -> Database:
    """It adds no table to the database, and no file beside it."""
    if file := sqlite_file(url):
        check_location(file)
    database = Database(url, read_only=True)
    inspecting(database, partial(is_complete, database))
    empty = f"The database {shown(url)} has no study yet. Start one with `trialyard run`."
    _limit_to_reading(database, StorageError(empty))
    return database


def _limit_to_reading(database: Database, denial: StorageError) -> None:
    database.missing_table_views = inspecting(database, partial(missing_table_views, denial=denial))
    database.write_denial = str(denial)


def inspecting(database: Database, work: Callable[[Connection], T], timeout: float = 60) -> T:
    """On a connection of SQLAlchemy's own, which can look at the schema and change it."""
    began = time.monotonic()
    while True:
        try:
            with database.engine.connect() as connection:
                return work(connection)
        except StorageError:
            raise
        except Exception as error:  # A driver meets a wrong option with errors of any kind.
            failure = translate(database.url, error, opening=True)
        waited = time.monotonic() - began
        if not isinstance(failure, Unavailable) or not (
            failure.locked or (failure.crowded and waited < CLOSING_SECONDS)
        ):
            raise failure
        if failure.locked and waited > timeout:
            raise Unavailable(f"{failure} End the process that holds the lock.", locked=True)
        time.sleep(0.1)


def _make_ready(database: Database, connection: Connection, journal: str | None) -> None:
    if not is_complete(database, connection):
        for statement in database.backend.lock_schema:
            connection.exec_driver_sql(statement)
        # An error from here on closes the connection, which rolls back and frees the lock.
        if not is_complete(database, connection, locked=True):
            _create(connection)
            is_complete(database, connection, locked=True)
        for statement in database.backend.unlock_schema:
            connection.exec_driver_sql(statement)
    if database.backend.name == "mysql":
        _widen_mysql_texts(connection)
    if journal and connection.exec_driver_sql("PRAGMA journal_mode").scalar() != journal:
        connection.exec_driver_sql(f"PRAGMA journal_mode = {journal}")


def is_complete(database: Database, connection: Connection, *, locked: bool = False) -> bool:
    """Whether nothing is left to create. Raises for a schema that we do not know.

    Only with ``locked`` are foreign tables refused: until then a peer may be halfway through ours.
    """
    inspector = inspect(connection)
    names = set(inspector.get_table_names())
    prefix = f"The database {shown(database.url)}"
    revision = _only_value(connection, names, "alembic_version")
    if revision not in (None, OPTUNA_REVISION):
        raise StorageError(
            f"{prefix} has the schema {revision!r}, not Optuna's {OPTUNA_REVISION}, and was left "
            "untouched. If an older Optuna made it, run `optuna storage upgrade`; if a newer one, "
            "upgrade trialyard; otherwise choose another database."
        )
    version = _only_value(connection, names, "yard_version")
    if version not in (None, *range(1, VERSION + 1)):
        raise StorageError(
            f"{prefix} has version {version} of trialyard's tables, and this release knows "
            f"version {VERSION}. It was left untouched. Upgrade trialyard."
        )
    if revision and version == VERSION:
        return True
    if locked:
        present = names & OPTUNA_TABLES.keys()
        foreign = any(
            tables.columns_of(table) - {c["name"] for c in inspector.get_columns(table)}
            for table in present
        )
        if foreign or (database.backend.name == "sqlite" and names and not present):
            raise StorageError(
                f"{prefix} holds tables that are not Optuna's, and was left untouched. "
                "Choose another database."
            )
    return False


def _only_value(connection: Connection, names: Container[str], table: str) -> object:
    return connection.exec_driver_sql(f"SELECT * FROM {table}").scalar() if table in names else None


def _create(connection: Connection) -> None:
    """Each step can be repeated, and the version comes last: MySQL cannot roll these back."""
    if connection.dialect.name == "mysql":  # Leases need transactions.
        connection.exec_driver_sql("SET default_storage_engine = InnoDB")
    if not _only_value(connection, inspect(connection).get_table_names(), "alembic_version"):
        _create_optunas_tables(connection)
    indexes = {index["name"] for index in inspect(connection).get_indexes("trials")}
    for name, columns in _TRIAL_INDEXES.items():
        if name not in indexes:
            connection.exec_driver_sql(f"CREATE INDEX {name} ON trials ({columns})")
    tables.metadata.create_all(connection)
    for table in tables.metadata.sorted_tables:
        for column in _missing_columns(connection, table):
            definition = CreateColumn(column).compile(dialect=connection.dialect)
            connection.exec_driver_sql(f"ALTER TABLE {table.name} ADD COLUMN {definition}")
    connection.exec_driver_sql("DELETE FROM yard_version")
    connection.exec_driver_sql(f"INSERT INTO yard_version VALUES ({VERSION})")


def _create_optunas_tables(connection: Connection) -> None:
    """What ``RDBStorage`` does to an empty database, but on the connection that holds our lock."""
    models = table_models()
    models.BaseModel.metadata.create_all(connection)
    for table in models.BaseModel.metadata.sorted_tables:
        for index in table.indexes:  # On MySQL, a try that was cut short may have left one out.
            index.create(connection, checkfirst=True)
    if connection.dialect.name == "mysql":
        _sharpen_mysql(connection)
    info = models.BaseModel.metadata.tables["version_info"]
    if connection.execute(info.select()).first() is None:
        row = {"schema_version": models.SCHEMA_VERSION, "library_version": optuna.__version__}
        connection.execute(info.insert().values(version_info_id=1, **row))
    # As Alembic would, but importing it and Optuna's migrations takes longer than all the rest.
    connection.exec_driver_sql(
        """CREATE TABLE IF NOT EXISTS alembic_version (version_num VARCHAR(32) NOT NULL,
        CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num))"""
    )
    connection.exec_driver_sql(f"INSERT INTO alembic_version VALUES ('{schema_revision()}')")


def _sharpen_mysql(connection: Connection) -> None:
    """By default it drops fractions of a second, and takes ``lr`` and ``LR`` for one name."""
    with suppress(DBAPIError):  # Without the ALTER privilege it still works as stock Optuna does.
        connection.exec_driver_sql(
            "ALTER TABLE trials"
            " MODIFY datetime_start DATETIME(6), MODIFY datetime_complete DATETIME(6)"
        )
        for table in OPTUNA_TABLES:
            if {"key", "param_name", "study_name"} & tables.columns_of(table):
                connection.exec_driver_sql(
                    f"ALTER TABLE {table} CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
                )


def _widen_mysql_texts(connection: Connection) -> None:
    """Optuna's ``TEXT`` holds 64 KB there. Without the privilege, a longer value is refused."""
    with suppress(DBAPIError):
        for table, column in connection.exec_driver_sql(_NARROW_ON_MYSQL).all():
            if table in OPTUNA_TABLES:
                connection.exec_driver_sql(f"ALTER TABLE {table} MODIFY {column} LONGTEXT")


def _missing_columns(connection: Connection, table: Table) -> list[Column[Any]]:
    present = {column["name"] for column in inspect(connection).get_columns(table.name)}
    return [column for column in table.c if column.name not in present]


def missing_table_views(connection: Connection, denial: StorageError) -> str:
    """A ``WITH`` clause that supplies our tables and columns where we may not add them.

    That is in a database of stock Optuna or of an earlier release, on a read-only disk or under a
    read-only role. Raises the denial if not even Optuna's tables are there.
    """
    inspector = inspect(connection)
    names = set(inspector.get_table_names())
    if not {"studies", "trials"} <= names:
        raise denial
    quote, parts = connection.dialect.identifier_preparer.quote, []
    for name, table in tables.metadata.tables.items():
        missing = _missing_columns(connection, table) if name in names else table.c
        if added := ", ".join(f"{_blank(column)} AS {quote(column.name)}" for column in missing):
            older = (
                f"older.*, {added} FROM {quote(str(inspector.default_schema_name))}.{name} older"
            )
            empty = f"{added} FROM studies WHERE 1 = 0"
            parts.append(f"{name} AS (SELECT {older if name in names else empty})")
    return f"WITH {', '.join(parts)} " if parts else ""


def _blank(column: Column[Any]) -> str:
    return "''" if isinstance(column.type, String) else "0"
