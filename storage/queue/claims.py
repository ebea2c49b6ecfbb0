"""The queue: giving a worker its next trial, within the budget, and keeping paused trials.

To Optuna a paused trial is waiting, but the queue hands one out only when asked for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto

from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import bindparam, exists, func, select

from .. import attrs
from ..rows.study_rows import StudyKey, read_budget
from ..rows.trial_rows import Changes, insert_trial, lock_trial, read_trials, set_state, write_trial
from ..sql import tables
from ..sql.connection import Session, Statement
from ..sql.encoding import store_json
from ..sql.tables import literal, state_is, trials
from . import leases, runners
from .leases import Lease, is_held_in_study

_lease, _attr = tables.leases.c, tables.user_attrs.c
is_paused = (
    (_lease.study == bindparam("uuid")) & (_lease.number == trials.c.number) & (_lease.paused == 1)
)
_ALL = Statement(
    select(trials.c.number, trials.c.trial_id, _lease.attempt).where(
        trials.c.study_id == bindparam("study_id"), state_is(TrialState.WAITING), is_paused
    )
)
_MARK = Statement(
    tables.leases.update()
    .where(_lease.study == bindparam("uuid"), _lease.number == bindparam("trial"))
    .values(paused=1)
)
_FORGET_OUTCOME = Statement(
    tables.user_attrs.delete().where(
        _attr.trial_id == bindparam("trial_id"),
        _attr.key.in_([literal(attrs.OUTCOME), literal(attrs.REASON)]),
    )
)


def paused_trials(session: Session, key: StudyKey) -> dict[int, tuple[int, int]]:
    """By number: the trial's id, and the attempt that paused it."""
    rows = session.all(_ALL, uuid=key.uuid, study_id=key.study_id)
    return {number: (trial_id, attempt) for number, trial_id, attempt in rows}


def pause(session: Session, lease: Lease, changes: Changes) -> None:
    """Give the lease back, and leave the trial paused. It does nothing if the lease is lost."""
    if leases.release(session, lease):
        write_trial(session, lease.trial_id, changes, leases.database_time(session))
        session.run(_MARK, uuid=lease.study.uuid, trial=lease.number)


def forget_outcome(session: Session, trial_id: int) -> None:
    """For a trial that goes on."""
    session.run(_FORGET_OUTCOME, trial_id=trial_id)


def prune(session: Session, key: StudyKey, reasons: Mapping[int, str]) -> list[FrozenTrial]:
    """End those of these trials that are still paused. The study's row must be locked."""
    waiting, ended = paused_trials(session, key), []
    for number in sorted(reasons.keys() & waiting.keys()):
        trial_id = waiting[number][0]
        if lock_trial(session, trial_id)[0] is not TrialState.WAITING:
            continue
        (trial,) = read_trials(session, [trial_id])
        # As in Optuna, a pruned trial's value is its last report.
        last = [*trial.intermediate_values.values()][-1:]
        noted = {attrs.OUTCOME: "pruned", attrs.REASON: reasons[number], attrs.ETA_SECONDS: 0.0}
        changes = Changes(
            user_attrs={name: store_json(value) for name, value in noted.items()},
            values=[value for value in last if not math.isnan(value)],
            state=TrialState.PRUNED,
        )
        write_trial(session, trial_id, changes, leases.database_time(session))
        ended.append(trial)
    return ended


# Giving a worker its next trial: the budget, the queue and the lease in one transaction.


_rows = tables.leases
_in_study = trials.c.study_id == bindparam("study_id")
_held = select(func.count()).select_from(_rows).where(is_held_in_study)
_its_state = select(trials.c.state).where(_in_study, trials.c.number == _rows.c.number)
# One statement, so that a trial that ends meanwhile is counted once: as held, or as done.
_TAKEN = Statement(
    select(
        select(func.count())
        .where(_in_study, state_is(TrialState.COMPLETE, TrialState.PRUNED))
        .scalar_subquery(),
        _held.where(_its_state.scalar_subquery() == tables.literal("RUNNING")).scalar_subquery(),
    )
)
_SAMPLING = Statement(_held.where(_rows.c.sampling == 1))
_EPOCHS = Statement(select(func.sum(_rows.c.epochs)).where(_rows.c.study == bindparam("uuid")))
_STEPS = Statement(select(func.sum(_rows.c.steps)).where(_rows.c.study == bindparam("uuid")))
_waiting = select(trials.c.trial_id, trials.c.number).where(
    _in_study, state_is(TrialState.WAITING), ~exists().where(is_paused)
)
_was_begun = (
    select(_rows.c.number)
    .where(_rows.c.study == bindparam("uuid"), _rows.c.number == trials.c.number)
    .exists()
)
# `+ 0` keeps the planner on the index of states, however many trials have ended.
_NEXT_QUEUED = Statement(_waiting.order_by(trials.c.number + 0).limit(1))
_NEXT_INTERRUPTED = Statement(_waiting.where(_was_begun).order_by(trials.c.number + 0).limit(1))
_INTERRUPTED = Statement(_waiting.where(_was_begun))
_TAKE = Statement(
    trials.update()
    .where(trials.c.trial_id == bindparam("trial_id"), state_is(TrialState.WAITING))
    .values(state=tables.literal("RUNNING"))
)


class NoTrial(Enum):
    FINISHED = auto()
    STOPPED = auto()
    ELSEWHERE = auto()  # Other runners hold all the trials that are left.
    LATER = auto()
    NEEDS_CHOICE = auto()  # Trials are paused, so the policy must choose.


@dataclass(frozen=True)
class Choice:
    resume: int | None
    """The paused trial to go on with; or ``None`` for a new one, if the budget has room."""


@dataclass(frozen=True, kw_only=True)
class StudyLeft:
    """What is left of a study's budget, and who is working on it."""

    trials: int | None
    """The new trials that may still start."""
    epochs: int | None
    seconds: float | None
    workers: dict[int, str]
    """The runner of each live worker."""


def read_study_left(session: Session, key: StudyKey) -> StudyLeft:
    budget = read_budget(session, key)
    trials_left = epochs_left = None
    if budget.trials is not None:
        done, running = session.all(_TAKEN, uuid=key.uuid, study_id=key.study_id)[0]
        taken = done + running + len(paused_trials(session, key))
        trials_left = max(budget.trials - taken - count_interrupted(session, key), 0)
    if budget.epochs is not None:
        epochs_left = budget.epochs - epochs_spent(session, key)
    live = [seen.runner for seen in runners.heartbeats(session, key) if seen.live]
    # The study goes on for as long as any of its runners does.
    seconds = [runner.seconds_left for runner in live if runner.seconds_left is not None]
    return StudyLeft(
        trials=trials_left,
        epochs=epochs_left,
        seconds=max(seconds) if live and len(seconds) == len(live) else None,
        workers={worker.id: runner.id for runner in live for worker in runner.workers},
    )


def epochs_spent(session: Session, key: StudyKey) -> int:
    return int(session.all(_EPOCHS, uuid=key.uuid)[0][0] or 0)


def steps_saved(session: Session, key: StudyKey) -> int:
    """It grows with every checkpoint that is saved within an epoch."""
    return int(session.all(_STEPS, uuid=key.uuid)[0][0] or 0)


def count_interrupted(session: Session, key: StudyKey) -> int:
    return len(session.all(_INTERRUPTED, uuid=key.uuid, study_id=key.study_id))


def claim(
    session: Session,
    key: StudyKey,
    *,
    runner: str,
    worker: int,
    exhausted: Callable[[Session], bool] | None = None,
    choice: Choice | None = None,
    only_queued: bool = False,
) -> Lease | NoTrial:
    """With ``exhausted``, trials draw their parameters one at a time, until it says true.

    Running trials of stock Optuna workers reserve no budget: nothing tells whether they live.
    """
    budget = read_budget(session, key, lock=True)
    held = [lease for lease, running in leases.held_leases(session, key).items() if running]
    for lease in held:
        if (lease.runner, lease.worker) == (runner, worker):
            return lease  # The answer to an earlier claim was lost.
    stop, alive = runners.runner_status(session, runner)
    if stop:
        return NoTrial.STOPPED
    where = {"uuid": key.uuid, "study_id": key.study_id}
    if not alive or (exhausted and session.all(_SAMPLING, uuid=key.uuid)[0][0]):
        return NoTrial.LATER
    waiting, has_room = paused_trials(session, key), True
    if budget.trials is not None:
        done, running = session.all(_TAKEN, **where)[0]
        has_room = done + running + len(waiting) < budget.trials
    spent = budget.epochs is not None and epochs_spent(session, key) >= budget.epochs
    found = None
    if has_room:
        found = _take_waiting(session, _NEXT_INTERRUPTED if spent else _NEXT_QUEUED, key)
    if found is None and waiting and choice is None:
        return NoTrial.NEEDS_CHOICE
    if found is None and choice is not None and choice.resume is not None:
        trial_id, _ = waiting.get(choice.resume, (None, None))
        if trial_id is None or not session.run(_TAKE, trial_id=trial_id):
            return NoTrial.NEEDS_CHOICE  # Another worker has got there first.
        found = trial_id, choice.resume
    if found is not None:
        forget_outcome(session, found[0])
    elif has_room and not (spent or only_queued) and not (exhausted and exhausted(session)):
        found = insert_trial(session, key.study_id, None, leases.database_time(session))
    elif held:
        return _wait_for(held, runner)
    else:
        return NoTrial.LATER if waiting else NoTrial.FINISHED
    trial_id, number = found
    lease = leases.grant(
        session,
        key,
        trial_id=trial_id,
        number=number,
        runner=runner,
        worker=worker,
        sampling=exhausted is not None,
    )
    if lease.attempt == 1:  # A resumed trial keeps its first date.
        set_state(session, trial_id, TrialState.RUNNING, leases.database_time(session))
    return lease


def _wait_for(held: list[Lease], runner: str) -> NoTrial:
    mine = any(lease.runner == runner for lease in held)
    return NoTrial.LATER if mine else NoTrial.ELSEWHERE


def _take_waiting(session: Session, first: Statement, key: StudyKey) -> tuple[int, int] | None:
    # Stock workers take queued trials without the study's lock, so one may get there first.
    while row := session.first(first, uuid=key.uuid, study_id=key.study_id):
        if session.run(_TAKE, trial_id=row[0]):
            return row[0], row[1]
    return None
