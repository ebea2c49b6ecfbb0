"""Which study ``stop`` means, when that study may so far be nothing but pending jobs."""

from __future__ import annotations

from ...storage import submissions
from ...storage.submissions import Submission
from ..errors import Refused
from ..place import Place
from . import commands


def meant(place: Place) -> tuple[str, list[Submission]]:
    """The study's name, and its arrays."""
    arrays, studies = place.read(submissions.still_open), place.study_names()
    unborn = {a.study_name for a in arrays if a.study_name not in studies and _may_be_queued(a)}
    names = [*studies, *sorted(unborn)]
    if place.study in unborn or (place.study is None and unborn and len(names) == 1):
        name = place.study or names[0]
    elif unborn and place.study not in studies:
        fault = f"There is no study {place.study!r}" if place.study else "There are several studies"
        raise Refused(f"{fault}. Choose one of {', '.join(map(repr, names))} with --study.")
    else:
        name = place.key.name
    return name, [array for array in arrays if array.study_name == name]


def _may_be_queued(array: Submission) -> bool:
    try:
        return bool(commands.states(array.job, array.job_name))
    except commands.SlurmError:
        return True
