"""What a Slurm job sees of its study, and the little that it writes there."""

from __future__ import annotations

from dataclasses import dataclass
from socket import gethostname

from optuna.trial import TrialState
from sqlalchemy import bindparam, func, select

from ...storage import claims, homes, leases, runners, submissions, tables
from ...storage.backends import Now
from ...storage.database import Session, Statement
from ...storage.overview import count_trials
from ...storage.runners import Sighting, Stop
from ...storage.submissions import Submission
from ...storage.tables import state_is, studies, trials

_STUDY_OF_JOB = Statement(
    select(studies.c.study_name)
    .where(studies.c.study_id == tables.homes.c.study_id)
    .where(tables.homes.c.study == tables.runners.c.study)
    .where(tables.runners.c.job == bindparam("job"), tables.runners.c.host == bindparam("host"))
    .where(tables.runners.c.seen_at > Now() - tables.runners.c.lease_seconds)
)
_INTERRUPTED = Statement(
    select(func.count())
    .where(trials.c.study_id == bindparam("study_id"), state_is(TrialState.WAITING))
    .where(tables.leases.c.study == bindparam("uuid"), tables.leases.c.number == trials.c.number)
)


@dataclass(frozen=True, kw_only=True)
class View:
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
    """It grows with every epoch, and with every trial that ends."""


def look(session: Session, known: Submission, job: str) -> View:
    submission = submissions.read(session, known)
    key = homes.find_study(session, submission.study_name)
    if key is None:
        return View(submission=submission)
    held = [lease for lease, running in leases.held_leases(session, key).items() if running]
    busy = {lease.runner for lease in held}
    live = [seen for seen in runners.sightings(session, key) if seen.live]
    own = _own(live, job)
    working = own is not None and own.runner.id in busy
    if own and working and submission.deadline is None and own.runner.seconds_left is not None:
        submissions.start_clock(session, submission, own.runner.seconds_left)
        submission = submissions.read(session, known)
    budget, counts = homes.read_budget(session, key), count_trials(session, key.study_id)
    epochs = claims.epochs_spent(session, key)
    return View(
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
        progress=epochs + counts.done + counts.failed,
    )


def follow_runner(session: Session, known: Submission, job: str) -> None:
    """A script may make its study's name up as it runs. Its runner's row then gives it away."""
    if row := session.first(_STUDY_OF_JOB, job=job, host=gethostname()):
        submissions.rename(session, known, row[0])


def unfinished(session: Session, view: View) -> int:
    """How many trials were begun and have no live runner. All of them are queued afterwards."""
    key = homes.find_study(session, view.submission.study_name)
    if key is None:
        return 0
    held = leases.held_leases(session, key)
    live = {seen.runner.id for seen in runners.sightings(session, key) if seen.live}
    for lease in held:
        if lease.runner not in live:
            leases.release(session, lease)
    return int(session.all(_INTERRUPTED, uuid=key.uuid, study_id=key.study_id)[0][0])


def _own(live: list[Sighting], job: str) -> Sighting | None:
    """The job's runner from before a requeue may still look alive, on another node."""
    own = (seen for seen in live if seen.runner.job == job and seen.runner.host == gethostname())
    return next(own, None)
