"""The database: reaching it, privileges, free connections, and the time of a round trip."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path

from ...storage.errors import StorageError
from ...storage.sql import health, sqlite_files
from ...storage.sql.advice import MORE_CONNECTIONS
from ...storage.sql.connection import Database
from ...storage.sql.schema import CLOSING_SECONDS, inspecting
from ...storage.sql.url import shown, sqlite_file
from ..display.styled_text import counted
from ..errors import UsageError
from ..study.join import check_writable
from ..study.locator import StudyLocator
from .finding import Finding, Level

SLOW_SECONDS = 0.05


def check_database(locator: StudyLocator, workers: int) -> Iterator[Finding]:
    check = "database"
    try:
        url = locator.url
        if (file := sqlite_file(url)) and not _is_usable(file):
            yield Finding(check, Level.OK, f"{shown(url)} will be made by the first run.")
            yield from _check_file_system(file)
            return
        with closing(Database(url)) as database:
            is_ready = inspecting(database, partial(health.is_ready, database), patience=5)
            tables = (
                "is ready" if is_ready else "answers; the first run will add trialyard's tables"
            )
            yield Finding(check, Level.OK, f"{shown(url)} {tables}.")
            yield from check_capacity(database, workers)
            if not file:
                check = "privileges"
                database.close()  # It may have taken the role's only connection.
                inspecting(database, partial(health.try_privileges, is_ready=is_ready), patience=5)
                yield Finding(check, Level.OK, "The user has all that a study needs.")
    except (StorageError, UsageError) as error:
        yield Finding(check, Level.FAILURE, str(error))


def check_capacity(database: Database, workers: int, others: int = 0) -> Iterator[Finding]:
    """For so many workers and other processes, beside the one that asks."""
    if file := sqlite_file(database.url):
        yield from _check_file_system(file)
        return
    count = partial(database.read, partial(health.free_connections, database))
    free = count(patience=CLOSING_SECONDS)
    if free is not None and free < workers + others:
        time.sleep(CLOSING_SECONDS)
        free = count()
    free = free and max(free - others, 0)
    if free is None:
        yield Finding("connections", Level.OK, "A pooler deals them out.")
    elif free < workers:
        level = Level.WARNING if free else Level.FAILURE
        facts = f"The database has connections for {free} of {counted(workers, 'worker')}."
        yield Finding("connections", level, f"{facts} {MORE_CONNECTIONS}")
    else:
        yield Finding("connections", Level.OK, f"There is room for {counted(free, 'worker')}.")
    seconds = database.read(health.round_trip_seconds)
    facts = f"The database answers in {1000 * seconds:.1f} ms."
    if seconds > SLOW_SECONDS:
        remedy = "Each report waits for several answers, so short epochs want a nearer server."
        yield Finding("round trip", Level.WARNING, f"{facts} {remedy}")
    else:
        yield Finding("round trip", Level.OK, facts)


def _is_usable(file: Path) -> bool:
    """Whether it exists. Raises if a study could not be kept in it."""
    sqlite_files.check_location(file)
    if sqlite_files.is_read_only(file):
        raise StorageError(f"{file} is read-only. Copy it to a folder that you can write to.")
    try:
        check_writable(file.parent)
    except UsageError:
        raise StorageError(f"{file} cannot be made. Choose another --dir or --storage.") from None
    return file.exists()


def _check_file_system(file: Path) -> Iterator[Finding]:
    kind = sqlite_files.file_system(file)
    if sqlite_files.is_doubtful(kind) and not sqlite_files.is_single_host():
        yield Finding(
            "database",
            Level.WARNING,
            f"{file} is on {kind}, where SQLite is slower and is safe for one host only. Put it on "
            "a local disk with --storage; or say --single-host if only this host uses it.",
        )
