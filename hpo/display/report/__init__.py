"""``report``: studies as one HTML file. This module reads them, and writes the file."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution

from ....observers.formatting import escape_controls
from ....storage import attrs
from ....storage.files import atomic_write
from ....storage.secrets import mask, mask_urls
from ....storage.sql.url import sqlite_file
from ...analysis.confirmation import read_confirmation
from ...analysis.study_results import StudyResults
from ...errors import UsageError
from ...study.locator import StudyLocator
from .page import render

_LONGEST_TEXT = 500
_SQLITE_SUFFIXES = ("", "-wal", "-shm", "-journal")


def write_report(locator: StudyLocator, names: Sequence[str], output: str) -> None:
    """Of the named studies, after that of ``--study``. With no name at all, of the only study."""
    try:
        target = Path(os.path.realpath(Path(output).expanduser()))
        problem = _problem(output, target, sqlite_file(locator.url))
    except (OSError, RuntimeError, ValueError) as error:
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
    if not problem:
        wanted = dict.fromkeys([locator.study, *names] if locator.study or not names else names)
        page = render([_read(replace(locator, study=name, read_only=True)) for name in wanted])
        try:
            with atomic_write(target) as file:
                file.write(page)
            return
        except OSError as error:
            problem = error.strerror
    raise UsageError(
        f"Cannot write the report to {output}: {problem}. Name another file with --output, such "
        "as report.html."
    )


def _problem(output: str, target: Path, database: Path | None) -> str | None:
    """A slip in ``--output`` must not cost a database or a script."""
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


def _read(locator: StudyLocator) -> StudyResults:
    """Its text holds no password and no control code, but is not escaped for HTML."""
    with closing(locator.opened) as storage:
        study = StudyResults.of(optuna.Study(locator.key.name, storage))
        confirmation = read_confirmation(locator) if locator.key.uuid else None
    clean = cache(lambda text: escape_controls(mask_urls(text))[:_LONGEST_TEXT])

    def value(each: Any) -> Any:
        return each if each is None or isinstance(each, int | float) else clean(str(each))

    # By id, since trials share them. The originals are kept, so that no id is used again.
    spaces = {id(each): each for trial in study.trials for each in trial.distributions.values()}
    cleaned = {
        key: CategoricalDistribution(list(map(value, each.choices)))
        for key, each in spaces.items()
        if isinstance(each, CategoricalDistribution)
    }
    for trial in study.trials:
        trial.params = {clean(name): value(each) for name, each in trial.params.items()}
        trial.distributions = {
            clean(n): cleaned.get(id(d), d) for n, d in trial.distributions.items()
        }
        for key in trial.user_attrs.keys() & {attrs.ERROR, attrs.REASON, attrs.OUTCOME}:
            trial.user_attrs[key] = clean(mask(str(trial.user_attrs[key])))
    if confirmation:  # The page takes a candidate's parameters from its trial.
        confirmation = replace(confirmation, drawn_names=[*map(clean, confirmation.drawn_names)])
    noted = {**study.system_attrs, attrs.METRIC_NAMES: list(map(clean, study.metrics))}
    return replace(study, name=clean(study.name), system_attrs=noted, confirmation=confirmation)
