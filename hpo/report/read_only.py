"""Opening a database without changing it.

The usual way adds our tables to a database of stock Optuna, and SQLite makes files beside one that
it merely reads. So an SQLite file is read from a copy, and a server is used as it is found.
"""

from __future__ import annotations

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path

from ...storage.errors import StorageError, Unavailable
from ...storage.optuna_storage import Storage, reopen
from ...storage.queue import slurm_arrays
from ...storage.rows.study_identity import StudyKey
from ...storage.sql.url import sqlite_file, sqlite_url
from ..errors import UsageError
from ..study.locator import StudyLocator

_LOCK_SECONDS = 60


@contextmanager
def read_only(locator: StudyLocator) -> Iterator[StudyLocator]:
    """A locator of the same studies, through which nothing is written to their database."""
    if locator.url.get_backend_name() != "sqlite":
        yield _ServerLocator(root=locator.root, storage=locator.storage, study=locator.study)
    elif (file := sqlite_file(locator.url)) is None or not file.exists():
        yield locator  # It says what is wrong when it is opened.
    else:
        with tempfile.TemporaryDirectory(prefix="trialyard-report-") as folder:
            copy = Path(folder) / "studies.db"
            try:
                _copy_database(file.resolve(), copy)
            except (OSError, sqlite3.Error) as error:
                raise UsageError(
                    f"The database {file} cannot be copied to {copy.parents[1]} to be read: "
                    f"{getattr(error, 'strerror', error)}. Check that it is a readable SQLite "
                    "file, and that TMPDIR has room for it."
                ) from None
            try:
                url = sqlite_url(copy).render_as_string()
                yield StudyLocator(root=locator.root, storage=url, study=locator.study)
            except StorageError as error:
                raise StorageError(str(error).replace(str(copy), str(file))) from None


def _copy_database(file: Path, copy: Path) -> None:
    if not _is_open(file):
        changed = file.stat().st_mtime_ns
        shutil.copyfile(file, copy)
        if Path(f"{file}-wal").exists():  # It came with a copy of a database that was in use.
            shutil.copyfile(f"{file}-wal", f"{copy}-wal")
        if not _is_open(file) and file.stat().st_mtime_ns == changed:
            return
    with (
        closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", _LOCK_SECONDS, uri=True)) as source,
        closing(sqlite3.connect(copy)) as target,
    ):
        source.backup(target, progress=_give_up_if_locked)


def _is_open(file: Path) -> bool:
    """Whether a process may be writing, so that only SQLite itself can make a sound copy."""
    return any(Path(f"{file}{suffix}").exists() for suffix in ("-shm", "-journal"))


def _give_up_if_locked(status: int, remaining: int, total: int) -> None:
    if status in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED):  # It would try again for ever.
        raise sqlite3.OperationalError("another process keeps it locked")


class _ServerLocator(StudyLocator):
    @cached_property
    def opened(self) -> Storage:
        return reopen(self.url)

    @cached_property
    def key(self) -> StudyKey:
        if self._has_our_tables():
            return super().key
        names = self.study_names()
        name = names[0] if self.study is None and len(names) == 1 else self.study
        if name is None or name not in names:
            problem = "No study was named" if name is None else f"There is no study {name!r}"
            raise UsageError(
                f"{problem}. The database has {', '.join(map(repr, names)) or 'none'}."
            )
        return StudyKey(name=name, study_id=self.opened.get_study_id_from_name(name), uuid="")

    def _has_our_tables(self) -> bool:
        try:
            self.read(slurm_arrays.still_open)
        except Unavailable:
            raise
        except StorageError:
            return False
        return True
