"""The queue: giving a worker its next trial, within the budget, and keeping paused trials.

To Optuna a paused trial is waiting, but the queue hands one out only when asked for it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from optuna.trial import FrozenTrial, TrialState

from .. import attrs
from ..rows.study_rows import StudyKey, name_of, read_budget
from ..rows.trial_rows import Changes, insert_trial, lock_trial, read_trials, write_trial
from ..sql.connection import Session
from ..sql.encoding import store_attrs
from ..sql.tables import IS_WAITING
from . import leases, runners
from .leases import IS_HELD_IN_STUDY, Lease

# The queue may hold 10,000 trials that never started. They all follow the last one that was
# leased, so no statement looks further than the first of them.
_LAST_LEASED = "(SELECT max(m.number) FROM yard_leases m WHERE m.study = :uuid)"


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


class WaitingTrial(NamedTuple):
    number: int
    trial_id: int
    attempts: int | None = None
    """``None`` if it was never leased."""
    paused: int | None = None


def read_study_left(session: Session, key: StudyKey, own_runner: str | None = None) -> StudyLeft:
    budget = read_budget(session, key)
    trials_left = epochs_left = None
    if budget.trials is not None:
        taken = _count_done_or_held(session, key)
        begun = sum(bool(trial.attempts) for trial in _earlier_waiting(session, key))
        trials_left = max(budget.trials - taken - begun, 0)
    if budget.epochs is not None:
        epochs_left = budget.epochs - epochs_spent(session, key)
    live = runners.live_runners(session, key, own_runner)
    last = runners.last_to_time_out(live)
    return StudyLeft(
        trials=trials_left,
        epochs=epochs_left,
        seconds=last.seconds_left if last else None,
        workers={worker.id: runner.id for runner in live for worker in runner.workers},
    )


def epochs_spent(session: Session, key: StudyKey) -> int:
    sql = "SELECT sum(epochs) FROM yard_leases WHERE study = :uuid"
    return int(session.value(sql, uuid=key.uuid) or 0)


def steps_saved(session: Session, key: StudyKey) -> int:
    """It grows with every checkpoint that is saved within an epoch."""
    sql = "SELECT sum(steps) FROM yard_leases WHERE study = :uuid"
    return int(session.value(sql, uuid=key.uuid) or 0)


def count_interrupted(session: Session, key: StudyKey) -> int:
    return sum(bool(t.attempts and not t.paused) for t in _earlier_waiting(session, key))


def paused_trials(session: Session, key: StudyKey) -> dict[int, WaitingTrial]:
    """By number, in order."""
    return {trial.number: trial for trial in _earlier_waiting(session, key) if trial.paused}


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
    sampling = f"SELECT 1 FROM yard_leases WHERE {IS_HELD_IN_STUDY} AND sampling = 1"
    if not alive or (exhausted and session.value(sampling, uuid=key.uuid)):
        return NoTrial.LATER

    earlier = _earlier_waiting(session, key)
    paused = {trial.number: trial for trial in earlier if trial.paused}
    has_room = (
        budget.trials is None or _count_done_or_held(session, key) + len(paused) < budget.trials
    )
    is_spent = budget.epochs is not None and epochs_spent(session, key) >= budget.epochs
    queue = _unpaused(session, key, earlier, only_begun=is_spent) if has_room else ()
    found = next((trial for trial in queue if _take(session, trial)), None)
    if found is None and choice is not None and choice.resume is not None:
        found = paused.get(choice.resume)
        if found is None or not _take(session, found):
            return NoTrial.NEEDS_CHOICE  # Another worker has got there first.
    if found is not None:
        trial_id, number = found.trial_id, found.number
    elif paused and choice is None:
        return NoTrial.NEEDS_CHOICE
    elif has_room and not (is_spent or only_queued) and not (exhausted and exhausted(session)):
        trial_id, number = insert_trial(session, key.study_id)
    elif held and not any(lease.runner == runner for lease in held):
        return NoTrial.ELSEWHERE
    else:
        return NoTrial.LATER if held or paused else NoTrial.FINISHED
    return leases.grant(
        session, key, trial_id, number, sampling=bool(exhausted), runner=runner, worker=worker
    )


def prune(session: Session, key: StudyKey, reasons: Mapping[int, str]) -> list[FrozenTrial]:
    """End those of these trials that are still paused."""
    name_of(session, key.study_id, lock=True)
    ended = []
    for number, trial_id, *_ in paused_trials(session, key).values():
        if number not in reasons or lock_trial(session, trial_id)[0] is not TrialState.WAITING:
            continue
        (trial,) = read_trials(session, [trial_id])
        # As in Optuna, a pruned trial's value is its last report.
        last = [
            value for value in [*trial.intermediate_values.values()][-1:] if not math.isnan(value)
        ]
        noted = {attrs.OUTCOME: "pruned", attrs.REASON: reasons[number], attrs.ETA_SECONDS: 0.0}
        changes = Changes(user_attrs=store_attrs(noted), values=last, state=TrialState.PRUNED)
        write_trial(session, trial_id, changes)
        ended.append(trial)
    return ended


def _count_done_or_held(session: Session, key: StudyKey) -> int:
    """One statement, so that a trial that ends meanwhile is counted once."""
    sql = f"""SELECT
        (SELECT count(*) FROM trials WHERE study_id = :study_id AND state IN ('COMPLETE', 'PRUNED'))
        + (SELECT count(*) FROM yard_leases l WHERE {IS_HELD_IN_STUDY} AND 'RUNNING' =
            (SELECT state FROM trials t WHERE study_id = :study_id AND t.number = l.number))"""
    return int(session.value(sql, **key.where))


def _earlier_waiting(session: Session, key: StudyKey) -> list[WaitingTrial]:
    """Those up to the last that was leased, by number."""
    sql = f"""SELECT t.number, t.trial_id, attempt, paused
        FROM trials t LEFT JOIN yard_leases l ON l.study = :uuid AND l.number = t.number
        WHERE t.study_id = :study_id AND t.state = 'WAITING' AND t.trial_id <= (
            SELECT trial_id FROM trials e WHERE e.study_id = :study_id AND e.number = {_LAST_LEASED}
        )"""
    return sorted(WaitingTrial(*row) for row in session.all(sql, **key.where))


def _unpaused(
    session: Session, key: StudyKey, earlier: Sequence[WaitingTrial], *, only_begun: bool
) -> Iterator[WaitingTrial]:
    """In the order in which to take them. Each is read only once the one before is gone."""
    yield from (t for t in earlier if not t.paused and (t.attempts or not only_begun))
    sql = f"""SELECT number, trial_id FROM trials WHERE study_id = :study_id AND {IS_WAITING}
        AND number > COALESCE({_LAST_LEASED}, -1) ORDER BY number LIMIT 1"""
    while not only_begun and (row := session.first(sql, **key.where)):
        yield WaitingTrial(*row)


def _take(session: Session, trial: WaitingTrial) -> bool:
    """Stock workers take queued trials without the study's lock, so one may get there first."""
    start = "UPDATE trials SET state = 'RUNNING' WHERE trial_id = :id AND state = 'WAITING'"
    if not session.run(start, id=trial.trial_id):
        return False
    forget = f"""DELETE FROM trial_user_attributes
        WHERE trial_id = :id AND "key" IN ('{attrs.OUTCOME}', '{attrs.REASON}')"""
    session.run(forget, id=trial.trial_id)
    if not trial.attempts:  # A resumed trial keeps its first date.
        write_trial(session, trial.trial_id, Changes(state=TrialState.RUNNING))
    return True
