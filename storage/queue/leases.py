"""Who may write to a trial. Locks are taken in one order: study, trial, lease."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from optuna.trial import TrialState
from sqlalchemy import Integer, bindparam, case, exists, null, select

from .. import attrs
from ..errors import LeaseLost
from ..rows.study_rows import StudyKey
from ..rows.trial_rows import Changes, write_trial
from ..sql.connection import Session, Statement, upsert
from ..sql.tables import leases, literal, study_system_attrs, trials

MAX_CRASHES = 3

_is_lease = (leases.c.study == bindparam("uuid")) & (leases.c.number == bindparam("trial"))
_is_held = _is_lease & (leases.c.attempt == bindparam("mine")) & leases.c.runner.is_not(None)
# A range, where IS NOT NULL would do, so that every planner reads it from the index.
is_held_in_study = (leases.c.study == bindparam("uuid")) & (leases.c.runner > literal(""))
_attr = study_system_attrs.c
_LOCK_TRIAL = Statement(
    select(trials.c.state)
    .where(
        trials.c.trial_id == bindparam("trial_id"),
        trials.c.number == bindparam("trial"),
        trials.c.study_id == bindparam("study_id"),
        # After a deletion, SQLite gives the same ids to another study's trials.
        exists().where(
            _attr.study_id == bindparam("study_id"),
            _attr.key == literal(attrs.UUID),
            _attr.value_json == bindparam("uuid_json"),
        ),
    )
    .with_for_update()
)
_RECORD = Statement(
    select(leases.c.attempt, leases.c.ended, leases.c.crashes)
    .add_columns(
        (leases.c.epochs > leases.c.epochs_at_crash) | (leases.c.steps > leases.c.steps_at_crash)
    )
    .where(_is_lease)
)
_EPOCHS = Statement(select(leases.c.epochs).where(_is_lease))
_GRANT = upsert(
    leases, ["study", "number"], ["attempt", "runner", "worker", "sampling", "ended", "paused"]
)
_done, _saved = bindparam("done", type_=Integer), bindparam("saved", type_=Integer)
_TOUCH = Statement(
    leases.update()
    .where(_is_held)
    .values(epochs=case((leases.c.epochs < _done, _done), else_=leases.c.epochs))
    .values(steps=case((leases.c.steps < _saved, _saved), else_=leases.c.steps))
)
_RELEASE_SAMPLING = Statement(leases.update().where(_is_held).values(sampling=0))
_FREE = Statement(
    leases.update()
    .where(_is_held)
    .values(runner=null(), worker=null(), sampling=0, ended=bindparam("by_holder"))
    .values(paused=bindparam("pauses"))
)
_COUNT_CRASH = Statement(
    leases.update()
    .where(_is_lease)
    .values(crashes=bindparam("count"), epochs_at_crash=leases.c.epochs)
    .values(steps_at_crash=leases.c.steps)
)
_HELD = Statement(
    select(leases.c.number, leases.c.attempt, leases.c.runner, leases.c.worker)
    .add_columns(trials.c.trial_id, trials.c.state)
    .join_from(
        leases,
        trials,
        (trials.c.study_id == bindparam("study_id")) & (trials.c.number == leases.c.number),
    )
    .where(is_held_in_study)
)


@dataclass(frozen=True, kw_only=True)
class Lease:
    study: StudyKey
    trial_id: int
    number: int
    attempt: int
    runner: str
    worker: int

    @property
    def where(self) -> dict[str, Any]:
        return {"uuid": self.study.uuid, "trial": self.number, "mine": self.attempt}


@dataclass(frozen=True, kw_only=True)
class Failure:
    outcome: attrs.Outcome
    reason: str
    seconds: float | None = None


def database_time(session: Session) -> datetime:
    return datetime.fromtimestamp(session.now())


def held_leases(session: Session, key: StudyKey) -> dict[Lease, bool]:
    """Each lease, and whether its trial still runs: a user can end one from optuna-dashboard."""
    return {
        Lease(
            study=key, trial_id=id_, number=number, attempt=attempt, runner=runner, worker=worker
        ): (state == TrialState.RUNNING.name)
        for number, attempt, runner, worker, id_, state in session.all(
            _HELD, uuid=key.uuid, study_id=key.study_id
        )
    }


def grant(
    session: Session,
    key: StudyKey,
    *,
    trial_id: int,
    number: int,
    runner: str,
    worker: int,
    sampling: bool,
) -> Lease:
    record = session.first(_RECORD, uuid=key.uuid, trial=number)
    attempt = record[0] + 1 if record else 1
    holder: dict[str, Any] = {
        "number": number,
        "attempt": attempt,
        "runner": runner,
        "worker": worker,
    }
    session.run(_GRANT, study=key.uuid, sampling=int(sampling), ended=0, paused=0, **holder)
    return Lease(study=key, trial_id=trial_id, **holder)


def hold(session: Session, lease: Lease, epochs: int = 0, steps: int = 0) -> None:
    """Keep the lease to the end of this transaction, or raise ``LeaseLost``."""
    progress = {"done": epochs, "saved": min(steps, 2**31 - 1)}
    if not (_is_running(session, lease) and session.run(_TOUCH, **lease.where, **progress)):
        raise LeaseLost(f"This worker no longer holds trial {lease.number}.")


def write(session: Session, lease: Lease, changes: Changes, epochs: int, steps: int = 0) -> None:
    """Write under the lease; a result ends it. After a lost answer, this can be called again."""
    try:
        # A trial that ends without a report still costs one epoch of the study's budget.
        hold(session, lease, max(epochs, int(changes.state is not None)), steps)
    except LeaseLost:
        record = session.first(_RECORD, uuid=lease.study.uuid, trial=lease.number)
        if changes.state is not None and record and record[:2] == (lease.attempt, 1):
            return
        raise
    if changes.state is None:
        write_trial(session, lease.trial_id, changes, datetime.now())
    else:
        write_trial(session, lease.trial_id, changes, database_time(session))
        session.run(_FREE, **lease.where, by_holder=1, pauses=0)


def epochs_of(session: Session, lease: Lease) -> int:
    """The epochs for which the trial has been charged so far."""
    row = session.first(_EPOCHS, uuid=lease.study.uuid, trial=lease.number)
    return int(row[0]) if row else 0


def release_sampling_lock(session: Session, lease: Lease) -> None:
    """The trial has all its parameters, so the next may draw its own."""
    session.run(_RELEASE_SAMPLING, **lease.where)


def release(session: Session, lease: Lease, pause: Changes | None = None) -> bool:
    """Take the lease away. Returns whether that put a running trial back in the queue.

    With ``pause``, which is written along, the trial is left paused.
    """
    running = _is_running(session, lease)
    freed = session.run(_FREE, **lease.where, by_holder=0, pauses=int(running and bool(pause)))
    if running and freed:
        waiting = replace(pause or Changes(), state=TrialState.WAITING)
        write_trial(session, lease.trial_id, waiting, datetime.now())
    return bool(running and freed)


def fail(session: Session, lease: Lease, failure: Failure) -> None:
    """End the trial on behalf of a worker that cannot."""
    is_pruned = failure.outcome is attrs.Outcome.PRUNED  # By a rank other than 0.
    noted: Mapping[str, Any] = {
        attrs.OUTCOME: failure.outcome,
        attrs.REASON if is_pruned else attrs.ERROR: failure.reason,
        attrs.SECONDS: failure.seconds,
    }
    stored = {key: json.dumps(value) for key, value in noted.items() if value is not None}
    state = TrialState.PRUNED if is_pruned else TrialState.FAIL
    write(session, lease, Changes(user_attrs=stored, state=state), 0)


def count_crash(session: Session, lease: Lease, epochs: int, steps: int = 0) -> int:
    """Returns how often the trial's process has now died with no progress between."""
    hold(session, lease, epochs, steps)
    where = {"uuid": lease.study.uuid, "trial": lease.number}
    *_, crashes, has_moved = session.all(_RECORD, **where)[0]
    count: int = 1 if has_moved else crashes + 1
    session.run(_COUNT_CRASH, **where, count=count)
    return count


def _is_running(session: Session, lease: Lease) -> bool:
    row = session.first(
        _LOCK_TRIAL,
        trial_id=lease.trial_id,
        trial=lease.number,
        study_id=lease.study.study_id,
        uuid_json=json.dumps(lease.study.uuid),
    )
    return row is not None and bool(row[0] == TrialState.RUNNING.name)
