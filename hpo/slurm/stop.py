"""Which study ``stop`` means, when that study may so far be nothing but pending jobs."""

from __future__ import annotations

from ...storage.queue import slurm_arrays
from ...storage.queue.slurm_arrays import Submission
from ..errors import UsageError
from ..study.locator import StudyLocator
from . import commands


def meant(locator: StudyLocator) -> tuple[str, list[Submission]]:
    """The study's name, and its arrays."""
    arrays, studies = locator.read(slurm_arrays.still_open), locator.study_names()
    unborn = {a.study_name for a in arrays if a.study_name not in studies and _may_be_queued(a)}
    names = [*studies, *sorted(unborn)]
    if locator.study in unborn or (locator.study is None and unborn and len(names) == 1):
        name = locator.study or names[0]
    elif unborn and locator.study not in studies:
        fault = (
            f"There is no study {locator.study!r}" if locator.study else "There are several studies"
        )
        raise UsageError(f"{fault}. Choose one of {', '.join(map(repr, names))} with --study.")
    else:
        name = locator.key.name
    return name, [array for array in arrays if array.study_name == name]


def _may_be_queued(array: Submission) -> bool:
    try:
        return bool(commands.states(array.job, array.job_name))
    except commands.SlurmError:
        return True
