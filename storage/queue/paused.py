"""Paused trials. To Optuna they are waiting, but the queue hands one out only when asked for it."""

from __future__ import annotations

import math
from collections.abc import Mapping

from optuna.trial import FrozenTrial, TrialState
from sqlalchemy import bindparam, select

from .. import attrs
from ..rows.study_identity import StudyKey
from ..rows.trial_reads import read_trials
from ..rows.trial_writes import Changes, lock_trial, write_trial
from ..sql import tables
from ..sql.connection import Session, Statement
from ..sql.encoding import store_json
from ..sql.tables import literal, state_is, trials
from . import leases
from .leases import Lease

_rows, _attr = tables.leases.c, tables.user_attrs.c
is_paused = (
    (_rows.study == bindparam("uuid")) & (_rows.number == trials.c.number) & (_rows.paused == 1)
)
_ALL = Statement(
    select(trials.c.number, trials.c.trial_id, _rows.attempt).where(
        trials.c.study_id == bindparam("study_id"), state_is(TrialState.WAITING), is_paused
    )
)
_MARK = Statement(
    tables.leases.update()
    .where(_rows.study == bindparam("uuid"), _rows.number == bindparam("trial"))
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
