"""Finding a study that exists already. Nothing here creates a database file or a study."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from ..errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.engine import URL

    from ...storage.optuna_storage import Storage
    from ...storage.rows.study_rows import StudyKey
    from ...storage.sql.connection import Session
    from .config import RunnerConfig, ScriptSettings, StudyConfig

T = TypeVar("T")

DATABASE_FILE = "studies.db"


@dataclass(frozen=True, kw_only=True)
class StudyLocator:
    """``--dir``, ``--storage`` and ``--study``. Its imports wait, so that ``--help`` is quick."""

    root: Path
    storage: str | None = field(default=None, repr=False)
    study: str | None = None
    read_only: bool = False
    """Whether even a database that lacks our tables is to be left as it is."""

    @property
    def url(self) -> URL:
        from ...storage.sql.url import parse_url, sqlite_url

        return parse_url(self.storage) if self.storage else sqlite_url(self.root / DATABASE_FILE)

    @cached_property
    def opened(self) -> Storage:
        from ...storage.optuna_storage import Storage, storage_on
        from ...storage.sql.schema import open_for_reading

        if self._missing_file() and (inner := self.root / "runs" / DATABASE_FILE).exists():
            raise UsageError(f"The study is one folder further down. Give --dir {inner.parent}.")
        if self._missing_file():
            raise UsageError(
                f"There is no database at {self._missing_file()}. Start a study with "
                "`trialyard run`, or say where it is with --dir or --storage."
            )
        return storage_on(open_for_reading(self.url)) if self.read_only else Storage(self.url)

    def read(self, work: Callable[[Session], T], *, timeout: float = 10.0) -> T:
        from ...storage.optuna_storage import database_of

        return database_of(self.opened).read(work, timeout=timeout)

    def write(self, work: Callable[[Session], T]) -> T:
        from ...storage.optuna_storage import TIMEOUT_SECONDS, database_of

        return database_of(self.opened).write(work, timeout=TIMEOUT_SECONDS)

    def study_names(self) -> list[str]:
        from ...storage.rows import study_rows

        return [] if self._missing_file() else self.read(study_rows.listed_names)

    @cached_property
    def key(self) -> StudyKey:
        """The study that is meant."""
        from ...storage.queue import slurm_arrays
        from ...storage.rows import study_rows

        names = self.read(study_rows.listed_names)
        name = self.study or (names[0] if len(names) == 1 else self._newest_run(names))
        exists = name in self.read(study_rows.all_names).values()
        key = self.read(lambda s: study_rows.find_study(s, str(name))) if exists else None
        if key is not None:
            return key
        for array in self.read(slurm_arrays.still_open):
            if array.study_name == name or (name is None and not names):
                raise UsageError(
                    f"Study {array.study_name!r} was submitted as Slurm array {array.job}, and no "
                    f"job has joined it yet. See `squeue --jobs={array.job}`, and DIR/slurm."
                )
        if not names:
            raise UsageError("The database has no study yet. Start one with `trialyard run`.")
        listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
        if name is None:
            raise UsageError(f"There are several studies: {listed}. Choose one with --study.")
        likely = difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {likely[0]!r}?" if likely else f"Choose one of {listed}."
        raise UsageError(f"There is no study {name!r}. {hint}")

    @cached_property
    def settings(self) -> StudyConfig | None:
        """``None`` for a study that no runner has joined."""
        from .config import StudyConfig

        return StudyConfig.load(self.opened.get_study_system_attrs(self.key.study_id))

    def trial_id(self, number: int) -> int:
        try:
            return self.opened.get_trial_id_from_study_id_trial_number(self.key.study_id, number)
        except KeyError:
            raise UsageError(
                f"Study {self.key.name!r} has no trial {number}. `trialyard export` lists them."
            ) from None

    def within_root(self, stored: object) -> Path | None:
        """A path from the database, which must not lead out of ``--dir``."""
        if not isinstance(stored, str) or not Path(stored).parts:
            return None
        relative = Path(stored)
        return None if relative.is_absolute() or ".." in relative.parts else self.root / relative

    def _newest_run(self, names: list[str]) -> str | None:
        """The last made of NAME, NAME-2 and so on, if one script has made them all."""
        from ...storage import attrs

        stem = min(names, key=len, default="")
        numbers = [name.removeprefix(f"{stem}-") for name in names if name != stem]
        if not (numbers and all(map(str.isdecimal, numbers))):
            return None
        last = names[-1]  # It may have the name of one that was deleted.
        stored = self.opened.get_study_system_attrs(self.opened.get_study_id_from_name(last))
        return last if stored.get(attrs.SETTINGS, {}).get("is_unnamed") else None

    def _missing_file(self) -> Path | None:
        from ...storage.sql.url import sqlite_file

        file = sqlite_file(self.url)
        return file if file and not file.exists() else None


def study_of_script(options: RunnerConfig, script: ScriptSettings) -> StudyLocator:
    """The one that ``run`` would join with this script, or else the only one."""
    locator = StudyLocator(root=options.root, storage=options.storage or script.storage)
    stem = options.target.stem
    name = options.study or script.study or (stem if stem in locator.study_names() else None)
    return replace(locator, study=name)
