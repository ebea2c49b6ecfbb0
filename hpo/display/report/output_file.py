"""Where the report goes. A slip in ``--output`` must not cost a database or a script."""

from __future__ import annotations

import os
from pathlib import Path

from ....storage.files import atomic_write
from ....storage.sql.url import sqlite_file
from ...errors import UsageError
from ...study.locator import StudyLocator

_REMEDY = "Name another file with --output, such as report.html."
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def checked_target(output: str, locator: StudyLocator) -> Path:
    """The file that will be replaced, with links followed."""
    try:
        target = Path(os.path.realpath(Path(output).expanduser()))
        problem = _problem(output, target, sqlite_file(locator.url))
    except (OSError, RuntimeError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
    if problem:
        raise UsageError(f"Cannot write the report to {output}: {problem}. {_REMEDY}")
    return target


def write_page(target: Path, page: str) -> None:
    try:
        with atomic_write(target) as file:
            file.write(page)
    except OSError as error:
        raise UsageError(
            f"Cannot write the report to {target}: {error.strerror}. {_REMEDY}"
        ) from None


def _problem(output: str, target: Path, database: Path | None) -> str | None:
    if database and str(target) in (os.path.realpath(database) + s for s in _SQLITE_SUFFIXES):
        return "that file belongs to the study's database"
    if target.is_dir() or output.endswith(os.sep):
        return "that is a folder"
    if (named := Path(output).expanduser()).exists() and not named.is_file():
        return "that is not a regular file"
    if not target.parent.is_dir():
        return f"there is no folder {target.parent}"
    if target.exists():
        with target.open("rb") as file:
            start = file.read(64).lower()
        if start.startswith(b"sqlite format"):
            return "that file is a database"
        is_page = target.suffix.lower() in (".html", ".htm") or start.startswith(b"<!doctype html")
        if start and not is_page:
            return "that file exists, and is not an HTML page"
    return None
