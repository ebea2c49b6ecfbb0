"""What a Slurm job sees of its study, and the little that it writes there."""

from __future__ import annotations

from dataclasses import dataclass
from socket import gethostname

from optuna.trial import FrozenTrial

from ...storage.overview import count_trials
from ...storage.queue import claims, leases, runners, slurm_arrays
from ...storage.queue.runners import Heartbeat, Stop
from ...storage.queue.slurm_arrays import Submission
from ...storage.rows import study_rows
from ...storage.sql.connection import Session
from ..errors import UsageError
from ..pausing import prune_at_end
from ..study.locator import StudyLocator
from . import commands


@dataclass(frozen=True, kw_only=True)
class StudyState:
    submission: Submission
    seconds_left: float | None = None
    """Of the array's ``--timeout``; negative once it has run out."""
    joined: bool = False
    """Whether this job's runner is in the study."""
    told_to_stop: bool = False
    working: bool = False
    holders: frozenset[str | None] = frozenset()
    """The jobs of the other live runners that hold trials. ``None`` is one outside Slurm."""
    full: bool = False
    """Whether the budget surely allows no further trial."""
    progress: int = 0
    """It grows with every epoch, every checkpoint within one, and every trial that ends."""


def read_study_state(session: Session, known: Submission, job: str) -> StudyState:
    submission = slurm_arrays.read(session, known)
    key = study_rows.find_study(session, submission.study_name)
    if key is None:
        return StudyState(submission=submission)
    held = [lease for lease, running in leases.held_leases(session, key).items() if running]
    busy = {lease.runner for lease in held}
    live = [seen for seen in runners.heartbeats(session, key) if seen.live]
    own = _own(live, job)
    working = own is not None and own.runner.id in busy
    if own and working and submission.deadline is None and own.runner.seconds_left is not None:
        slurm_arrays.start_clock(session, submission, own.runner.seconds_left)
        submission = slurm_arrays.read(session, known)
    budget, counts = study_rows.read_budget(session, key), count_trials(session, key.study_id)
    epochs = claims.epochs_spent(session, key)
    return StudyState(
        submission=submission,
        seconds_left=None if submission.deadline is None else submission.deadline - session.now(),
        joined=own is not None,
        told_to_stop=own is not None and own.stop is not Stop.NO,
        working=working,
        holders=frozenset(
            s.runner.job for s in live if s.runner.id in busy and s.runner.job != job
        ),
        full=(budget.trials is not None and counts.done + len(held) >= budget.trials)
        or (budget.epochs is not None and epochs >= budget.epochs),
        progress=epochs + claims.steps_saved(session, key) + counts.done + counts.failed,
    )


def follow_runner(session: Session, known: Submission, job: str) -> None:
    """A script may make its study's name up as it runs. Its runner's row then gives it away."""
    if (name := runners.study_of_job(session, job)) is not None:
        slurm_arrays.rename(session, known, name)


def unfinished(session: Session, state: StudyState) -> int:
    """How many trials were begun and have no live runner. All of them are queued afterwards."""
    key = study_rows.find_study(session, state.submission.study_name)
    if key is None:
        return 0
    held = leases.held_leases(session, key)
    live = {seen.runner.id for seen in runners.heartbeats(session, key) if seen.live}
    for lease in held:
        if lease.runner not in live:
            leases.release(session, lease)
    return claims.count_interrupted(session, key)


def prune_paused(session: Session, known: Submission) -> list[FrozenTrial]:
    """The array's time may run out while none of its jobs has a runner."""
    key = study_rows.find_study(session, known.study_name)
    return [] if key is None else prune_at_end(session, key)


def _own(live: list[Heartbeat], job: str) -> Heartbeat | None:
    """The job's runner from before a requeue may still look alive, on another node."""
    own = (seen for seen in live if seen.runner.job == job and seen.runner.host == gethostname())
    return next(own, None)


def meant(locator: StudyLocator) -> tuple[str, list[Submission]]:
    """The name and the arrays of the study that ``stop`` means, which may not exist yet."""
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
