"""The queue: giving a worker its next trial, within the budget, and keeping paused trials.

To Optuna a paused trial is waiting, but the queue hands one out only when asked for it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import bindparam, func, select

from .. import attrs
from ..rows.study_rows import StudyKey, name_of, read_budget
from ..rows.trial_rows import Changes, insert_trial, lock_trial, read_trials, set_state, write_trial
from ..sql import tables
from ..sql.connection import Row, Session, Statement
from ..sql.encoding import store_json
from ..sql.tables import literal, state_is, trials
from . import leases, runners
from .leases import Lease, is_held_in_study

_lease, _attr = tables.leases.c, tables.user_attrs.c
_in_study = trials.c.study_id == bindparam("study_id")
_our_leases = _lease.study == bindparam("uuid")
_its_lease = _our_leases & (_lease.number == trials.c.number)

_held = select(func.count()).select_from(tables.leases).where(is_held_in_study)
_its_state = select(trials.c.state).where(_in_study, trials.c.number == _lease.number)
# One statement, so that a trial that ends meanwhile is counted once: as held, or as done.
_TAKEN = Statement(
    select(
        select(func.count())
        .where(_in_study, state_is(TrialState.COMPLETE, TrialState.PRUNED))
        .scalar_subquery(),
        _held.where(_its_state.scalar_subquery() == literal("RUNNING")).scalar_subquery(),
    )
)
_SAMPLING = Statement(_held.where(_lease.sampling == 1))
_EPOCHS = Statement(select(func.sum(_lease.epochs)).where(_our_leases))
_STEPS = Statement(select(func.sum(_lease.steps)).where(_our_leases))

# The queue may hold 10,000 trials that never started. They all follow the last one that was
# leased, so no statement looks further than the first of them.
_last_number = select(func.max(_lease.number)).where(_our_leases).correlate(None).scalar_subquery()
_last = trials.alias("last_leased").c
_last_id = select(_last.trial_id).where(
    _last.study_id == bindparam("study_id"), _last.number == _last_number
)
_EARLIER = Statement(
    select(trials.c.number, trials.c.trial_id, _lease.attempt, _lease.paused)
    .select_from(trials.outerjoin(tables.leases, _its_lease))
    .where(_in_study, state_is(TrialState.WAITING), trials.c.trial_id <= _last_id.scalar_subquery())
)
_NEXT_QUEUED = Statement(
    select(trials.c.trial_id, trials.c.number)
    .where(_in_study, trials.c.number > func.coalesce(_last_number, -1), tables.is_waiting)
    .order_by(trials.c.number)
    .limit(1)
)
_TAKE = Statement(
    trials.update()
    .where(trials.c.trial_id == bindparam("trial_id"), state_is(TrialState.WAITING))
    .values(state=literal("RUNNING"))
)
_FORGET_OUTCOME = Statement(
    tables.user_attrs.delete().where(
        _attr.trial_id == bindparam("trial_id"),
        _attr.key.in_([literal(attrs.OUTCOME), literal(attrs.REASON)]),
    )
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
        begun = sum(bool(attempt) for _, _, attempt, _ in _earlier_waiting(session, key))
        trials_left = max(budget.trials - done - running - begun, 0)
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
    return sum(
        bool(attempt and not paused) for *_, attempt, paused in _earlier_waiting(session, key)
    )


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
        found = _take_waiting(session, key, only_begun=spent)
    if found is None and waiting and choice is None:
        return NoTrial.NEEDS_CHOICE
    if found is None and choice is not None and choice.resume is not None:
        trial_id, _ = waiting.get(choice.resume, (None, None))
        if trial_id is None or not session.run(_TAKE, trial_id=trial_id):
            return NoTrial.NEEDS_CHOICE  # Another worker has got there first.
        found = trial_id, choice.resume
    if found is not None:
        session.run(_FORGET_OUTCOME, trial_id=found[0])
    elif has_room and not (spent or only_queued) and not (exhausted and exhausted(session)):
        found = insert_trial(session, key.study_id, None, leases.database_time(session))
    elif held:
        mine = any(lease.runner == runner for lease in held)
        return NoTrial.LATER if mine else NoTrial.ELSEWHERE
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


def _take_waiting(session: Session, key: StudyKey, *, only_begun: bool) -> tuple[int, int] | None:
    """The id and number of the first that is not paused.

    Stock workers take queued trials without the study's lock, so one may get there first.
    """
    for number, trial_id, attempt, paused in sorted(_earlier_waiting(session, key)):
        if not paused and (attempt or not only_begun) and session.run(_TAKE, trial_id=trial_id):
            return trial_id, number
    where = {"uuid": key.uuid, "study_id": key.study_id}
    while not only_begun and (row := session.first(_NEXT_QUEUED, **where)):
        if session.run(_TAKE, trial_id=row[0]):
            return row[0], row[1]
    return None


def _earlier_waiting(session: Session, key: StudyKey) -> Sequence[Row]:
    """The waiting trials up to the last that was leased: number, id, attempt and whether paused."""
    return session.all(_EARLIER, uuid=key.uuid, study_id=key.study_id)


def paused_trials(session: Session, key: StudyKey) -> dict[int, tuple[int, int]]:
    """By number: the trial's id, and the attempt that paused it."""
    rows = _earlier_waiting(session, key)
    return {number: (trial_id, attempt) for number, trial_id, attempt, paused in rows if paused}


def prune(session: Session, key: StudyKey, reasons: Mapping[int, str]) -> list[FrozenTrial]:
    """End those of these trials that are still paused."""
    name_of(session, key.study_id, lock=True)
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
