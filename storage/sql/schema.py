"""Opening a database: checking its schema, and creating or migrating it under one lock."""

from __future__ import annotations

import os
import sqlite3
import time
from contextlib import closing, suppress
from pathlib import Path

import optuna
import psutil
from sqlalchemy import Connection, inspect
from sqlalchemy.engine import URL
from sqlalchemy.exc import DBAPIError

from ..errors import StorageError, Unavailable
from ..optuna_private import table_models
from . import tables
from .connection import Database
from .migrations import VERSION, migrate
from .url import shown, sqlite_file

OPTUNA_REVISION = "v3.2.0.a"
SINGLE_HOST_VARIABLE = "TRIALYARD_SINGLE_HOST"

_OPTUNA_TABLES = (tables.studies, tables.trials, *tables.STUDY_PARTS, *tables.TRIAL_PARTS)
_TRIAL_INDEXES = {"yard_trials_state": "study_id, state", "yard_trials_number": "study_id, number"}
_NETWORK_FILE_SYSTEMS = (
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "afs", "9p", "lustre", "gpfs", "beegfs", "ceph"),
    *("panfs", "wekafs", "glusterfs", "sshfs", "ceph-fuse", "gcsfuse", "s3fs", "juicefs", "rclone"),
)


def open_database(url: URL) -> Database:
    """Connect, and leave the database ready for use, or untouched if it is not one that we know."""
    file = sqlite_file(url)
    journal = _prepare_file(file) if file else None
    if url.get_backend_name() == "sqlite" and file is None:
        raise StorageError(
            "An SQLite database in memory cannot be shared. Name a file: sqlite:///studies.db."
        )
    database = Database(url)
    deadline = time.monotonic() + 60
    while True:
        try:
            with database.engine.connect() as connection:
                _make_ready(database, connection, journal)
            return database
        except (DBAPIError, TypeError) as error:  # A driver meets an unknown option: TypeError.
            failure = database.translate(error)
        if not (isinstance(failure, Unavailable) and failure.locked):
            remedy = (
                "Check that the file is a writable SQLite database, or name another."
                if file
                else "Check the URL, and that the server is running and has that database."
            )
            raise type(failure)(f"{failure} {remedy}")
        if time.monotonic() > deadline:
            raise Unavailable(f"{failure} End the process that holds the lock.", locked=True)
        time.sleep(0.1)


def _prepare_file(file: Path) -> str:
    """Make the file's folder, and choose the journal mode that is safe there."""
    kind = file_system(file)
    shared = kind.removeprefix("fuse.") in _NETWORK_FILE_SYSTEMS
    if shared and os.environ.get(SINGLE_HOST_VARIABLE, "").lower() in ("", "0", "false", "no"):
        raise StorageError(
            f"{file} is on a network file system ({kind}), where SQLite's locks cannot be trusted "
            "between hosts. Use PostgreSQL or MariaDB (TRIALYARD_STORAGE), or a local disk. If "
            f"only this host uses the file, say so with --single-host or {SINGLE_HOST_VARIABLE}=1."
        )
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise StorageError(
            f"Cannot make the folder {file.parent} for the database: {error.strerror}. "
            "Choose a folder that you can write to."
        ) from None
    return "delete" if shared else "wal"


def has_our_tables(file: Path) -> bool:
    """Whether the file is an SQLite database of ours. It is only read."""
    query = "SELECT 1 FROM sqlite_master WHERE name = ?"
    with suppress(OSError, sqlite3.Error):
        if file.is_file():
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", 60, uri=True)) as database:
                return database.execute(query, [tables.yard_studies.name]).fetchone() is not None
    return False


def file_system(path: Path) -> str:
    """The type of the file system that holds the path."""
    path = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    # Of several mounts on one folder, the last hides the others.
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""


def _make_ready(database: Database, connection: Connection, journal: str | None) -> None:
    if not _is_complete(database, connection):
        for statement in database.backend.lock_schema:
            connection.exec_driver_sql(statement)
        # An error from here on closes the connection, which rolls back and frees the lock.
        if not _is_complete(database, connection, locked=True):
            _create(connection)
            _is_complete(database, connection, locked=True)
        for statement in database.backend.unlock_schema:
            connection.exec_driver_sql(statement)
    if journal and connection.exec_driver_sql("PRAGMA journal_mode").scalar() != journal:
        connection.exec_driver_sql(f"PRAGMA journal_mode = {journal}")


def _is_complete(database: Database, connection: Connection, *, locked: bool = False) -> bool:
    """Whether nothing is left to create. Raises for a schema that we do not know."""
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
    version = _only_value(connection, names, tables.version.name)
    if version not in (None, *range(1, VERSION + 1)):
        raise StorageError(
            f"{prefix} has version {version} of trialyard's tables, and this release knows "
            f"version {VERSION}. It was left untouched. Upgrade trialyard."
        )
    if revision and version == VERSION:
        return True
    if locked:  # Before that, a peer may be halfway through creating the tables.
        present = [table for table in _OPTUNA_TABLES if table.name in names]
        foreign = any(
            set(table.c.keys()) - {c["name"] for c in inspector.get_columns(table.name)}
            for table in present
        )
        if foreign or (database.backend.name == "sqlite" and names and not present):
            raise StorageError(
                f"{prefix} holds tables that are not Optuna's, and was left untouched. "
                "Choose another database."
            )
    return False


def _only_value(connection: Connection, names: set[str], table: str) -> object:
    return connection.exec_driver_sql(f"SELECT * FROM {table}").scalar() if table in names else None


def _create(connection: Connection) -> None:
    """Each step can be repeated, and the version comes last: MySQL cannot roll these back."""
    inspector = inspect(connection)
    if not _only_value(connection, set(inspector.get_table_names()), "alembic_version"):
        _create_optunas_tables(connection)
    indexes = {index["name"] for index in inspect(connection).get_indexes("trials")}
    for name, columns in _TRIAL_INDEXES.items():
        if name not in indexes:
            connection.exec_driver_sql(f"CREATE INDEX {name} ON trials ({columns})")
    tables.metadata.create_all(connection)
    migrate(connection)
    connection.execute(tables.version.delete())
    connection.execute(tables.version.insert().values(version=VERSION))


def _create_optunas_tables(connection: Connection) -> None:
    """What ``RDBStorage`` does to an empty database, but on the connection that holds our lock."""
    from alembic.runtime.migration import MigrationContext
    from alembic.script import ScriptDirectory

    models = table_models()
    models.BaseModel.metadata.create_all(connection)
    if connection.dialect.name in ("mysql", "mariadb"):
        _sharpen_mysql(connection)
    info = models.BaseModel.metadata.tables["version_info"]
    if connection.execute(info.select()).first() is None:
        row = {"schema_version": models.SCHEMA_VERSION, "library_version": optuna.__version__}
        connection.execute(info.insert().values(version_info_id=1, **row))
    scripts = ScriptDirectory(str(Path(str(models.__file__)).with_name("alembic")))
    MigrationContext.configure(connection).stamp(scripts, "head")


def _sharpen_mysql(connection: Connection) -> None:
    """By default it drops fractions of a second, and takes ``lr`` and ``LR`` for one name."""
    with suppress(DBAPIError):  # Without the ALTER privilege it still works as stock Optuna does.
        connection.exec_driver_sql(
            "ALTER TABLE trials"
            " MODIFY datetime_start DATETIME(6), MODIFY datetime_complete DATETIME(6)"
        )
        for table in _OPTUNA_TABLES:
            if {"key", "param_name", "study_name"} & set(table.c.keys()):
                connection.exec_driver_sql(
                    f"ALTER TABLE {table.name} CONVERT TO CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
                )
