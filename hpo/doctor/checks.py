"""All of ``doctor``'s checks, and those of them that ``run`` and ``submit`` make as they start."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from ...storage.errors import StorageError
from ...storage.sql.connection import Database
from ..study.locator import StudyLocator
from .database import check_capacity, check_database
from .finding import Finding, Level
from .folder import check_folder


def all_checks(locator: StudyLocator) -> Iterator[Finding]:
    from ..supervisor.devices import choose_gpus
    from .gpus import check_gpus
    from .slurm import check_slurm
    from .versions import check_versions

    gpus = choose_gpus(None)
    yield from check_versions()
    yield from check_gpus(gpus)
    yield from check_database(locator, workers=len(gpus) or 1)
    yield from check_folder(locator.root)
    yield from check_slurm(locator)


def starting_warnings(database: Database, root: Path, workers: int, others: int = 0) -> list[str]:
    """They refuse nothing, and wait only to count a shortage again. Workers check their GPUs."""
    findings = list(check_folder(root))
    with suppress(StorageError):
        findings += check_capacity(database, workers, others)
    return as_warnings(findings)


def as_warnings(findings: Iterable[Finding]) -> list[str]:
    messages = (each.message for each in findings if each.status is not Level.OK)
    return [f"Warning: {message[:1].lower()}{message[1:]}" for message in messages]
